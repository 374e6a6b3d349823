//! A real front, link and bridge, against qemu-storage-daemon and against scripted backends.

mod net;
mod protocol;
mod recovery;
mod storage_daemon;
mod support;
