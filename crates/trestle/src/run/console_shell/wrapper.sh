#!/bin/sh
# Runs $1, and writes its output, errors and status as digits that are in no text.
# The pipes also keep programs from paging or colouring their output.
digits() { od -An -v -b | tr -dc 0-7 | tr 0-7 "$1"; }
exec 5>&1
status=$({ { { sh -c "$1" </dev/null 3>&- 4>&- 5>&-; echo $? >&4; } 2>&3 |
    digits '\370-\377' >&5; } 3>&1 | digits '\020-\027' >&5; } 4>&1)
printf '\365'
printf %03o "$status" | tr 0-7 '\370-\377'
