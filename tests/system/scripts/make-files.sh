#!/bin/sh
# Usage: make-files.sh FOLDER FIRST LAST
# Makes the directories FIRST to LAST, with 1,000 empty files in each.
set -e
names=$(seq 1000)
for directory in $(seq "$2" "$3"); do
    mkdir "$1/$directory"
    cd "$1/$directory"
    for name in $names; do : >"$name"; done
done
