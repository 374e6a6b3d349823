//! First writes to a disk, against writing the same places again.

use std::path::Path;

use anyhow::Result;
use system_plan::Layout;

use crate::rig::Rig;
use crate::subject::VM;
use crate::{programs, scenes};

const SIZE: &str = "1G";

pub struct Job {
    pub rows: [&'static str; 2],
    /// fio picks the same places each time, and none twice.
    options: &'static str,
}

/// Each has a disk of its own.
pub const JOBS: [Job; 3] = [
    Job {
        rows: ["first-write-4k-qd1", "rewrite-4k-qd1"],
        options: "--rw=randwrite --bs=4k --iodepth=1 --number_ios=8192",
    },
    Job {
        rows: ["first-write-4k-qd32", "rewrite-4k-qd32"],
        options: "--rw=randwrite --bs=4k --iodepth=32 --number_ios=32768",
    },
    Job { rows: ["first-write-1m", "rewrite-1m"], options: "--rw=write --bs=1m --iodepth=4" },
];

pub fn layout(folder: &Path) -> Result<Layout> {
    let disk = |index| format!("{{ type = 'block', image = '{index}.img', size = '{SIZE}' }}");
    let disks: Vec<String> = (0..JOBS.len()).map(disk).collect();
    let text = format!(
        "[service.io]\nmemory = '256M'\npassthrough = ['storage']
         [vm.{VM}]\nmemory = '512M'\nshared_memory = 'all'\npackages = ['fio']\ndevice = [{}]",
        disks.join(", ")
    );
    scenes::layout(&text, folder)
}

fn device(disk: usize) -> String {
    format!("/dev/vd{}", ('a'..).nth(disk).unwrap_or_default())
}

impl Rig<'_> {
    /// Requests a second. The flush that follows is not timed, and leaves the host's disk idle.
    pub fn write_new_disk(&mut self, disk: usize) -> Result<f64> {
        let job = format!("--direct=1 --ioengine=libaio --size={SIZE} {}", JOBS[disk].options);
        let (rate, _) = programs::fio(&mut self.machine, VM, &device(disk), &job)?;
        self.run(&format!("sync {}", device(disk))).map(|_| rate)
    }

    /// It does not depend on the row before it having been chosen.
    pub fn rewrite_disk(&mut self, disk: usize) -> Result<f64> {
        self.write_new_disk(disk)?;
        self.write_new_disk(disk)
    }
}
