#!/bin/sh
# Changes an overlay whose layers are all in /mnt, as a container's are, and lists it afresh.
set -e
cd /mnt
mkdir -p lower/emptied lower/moved upper work merged
echo old | tee lower/changed lower/removed lower/emptied/file lower/moved/file >/dev/null
ln -s changed lower/link
layers=lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=on,index=on
mount -t overlay -o $layers overlay merged
echo new >>merged/changed
chown -h 5 merged/link
rm -r merged/removed merged/emptied
mkdir merged/emptied
mv merged/moved merged/renamed
umount merged
echo 3 >/proc/sys/vm/drop_caches
mount -t overlay -o $layers overlay merged
cd merged
find . | sort | xargs
cat link
