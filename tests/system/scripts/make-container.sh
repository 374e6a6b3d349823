#!/bin/sh
# Usage: make-container.sh ROOT APPLICATION
# Makes app.tar with umoci: a layer from the folder ROOT, one with APPLICATION, and one that deletes.
set -e
umoci init --layout oci
umoci new --image oci:app
umoci insert --rootless --image oci:app "$1" /
umoci insert --rootless --image oci:app "$2" /srv/app
umoci insert --rootless --image oci:app --whiteout /usr/share/doc
umoci config --image oci:app --architecture arm64 --os linux --config.user 1000:2000 \
    --config.workingdir /srv --config.env DATABASE=/data/visits.db --config.entrypoint socat \
    --config.cmd tcp-listen:80,fork,reuseaddr --config.cmd 'system:sh app'
umoci gc --layout oci
tar -cf app.tar -C oci .
