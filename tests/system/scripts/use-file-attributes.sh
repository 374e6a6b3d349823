#!/bin/sh
# Prints what the folder at /mnt keeps of owners, times, links, attributes and ACLs.
set -e
as_user() { /usr/bin/setpriv --reuid "$1" --regid "$1" --clear-groups sh -c "$2"; }
forget() { echo 3 >/proc/sys/vm/drop_caches; }
cd /mnt
echo data >file
chown 100000:34 file
/usr/bin/touch -d '2100-01-02 03:04:05.123456789 UTC' file
ln file hard
ln -s file soft
for name in user.a trusted.b security.c; do /usr/bin/setfattr -n $name -v $name file; done
/usr/bin/setfattr -h -n trusted.d -v link soft
forget
/usr/bin/stat -c '%u:%g %h %.9Y' hard
/usr/bin/getfattr -h -d -m - hard soft | grep '='

mkdir -m 2770 team
chgrp 55 team
setfacl -m u:7:rwx,d:u:8:r team
forget
as_user 7 'umask 077; echo shared >team/note'
as_user 9 'ls team' 2>/dev/null || echo refused
stat -c '%u:%g %a' team/note
getfacl -cn team/note | grep user:8

echo 'exit 0' >program
chmod 6777 program
as_user 7 'echo >>program'
forget
stat -c %a program
