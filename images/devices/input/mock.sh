#!/bin/sh
# The device lasts as long as evemu-device, which prints "NAME: NODE" once it is there.
mkfifo /run/mock-input
evemu-device /usr/lib/trestle/mock-input.evemu >/run/mock-input &
read -r line </run/mock-input && ln -s "${line##*: }" /dev/input/mock
