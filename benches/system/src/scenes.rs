//! Systems that each show one feature of Trestle on seL4: real time, slots, and the minimal profile.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Error, Result};
use system_plan::{Access, BUILT_IN_CMDLINE, Board, Hypervisor, Layout, System};
use trestle::build::Builder;
use trestle::host::process::{CommandOutcome, command};

use crate::rig::Rig;
use crate::subject::VM;

pub fn layout(text: &str, folder: &Path) -> Result<Layout> {
    let system = System::parse("the benchmark's system", text, Some(folder))?;
    Ok(Layout::new(system, Board::emulated("qemu-virt").map_err(Error::msg)?, Hypervisor::Sel4)?)
}

pub fn real_time(folder: &Path) -> Result<Layout> {
    let example = include_str!("../../../images/examples/real-time.toml");
    layout(&example.replace("vm.control", &format!("vm.{VM}")), folder)
}

/// The guest runs only when the service VM has nothing to do.
pub fn minimal(folder: &Path) -> Result<Layout> {
    let example = include_str!("../../../images/examples/minimal.toml");
    let system = example.replace("service.io", &format!("service.{VM}"));
    layout(&system.replace("packages = [\"fio\"]", "priority = 0"), folder)
}

/// Two slots, of which one checks signatures, and the built-in Linux to load into them.
pub fn slots(builder: &Builder, folder: &Path) -> Result<Layout> {
    let loaded = layout("[vm.loaded]\nmemory = '64M'", folder)?;
    let [kernel, initrd] = builder.vm_images(&loaded, 0, Access::Open, &mut builder.output()?)?;
    fs::write(folder.join("Image"), kernel)?;
    fs::write(folder.join("initrd"), initrd)?;
    let sign = "sign --key key --kernel Image --initrd initrd --output sig --cmdline";
    let sign: Vec<_> = sign.split(' ').chain([BUILT_IN_CMDLINE]).collect();
    for arguments in [vec!["make-key", "key"], sign] {
        command(std::env::current_exe()?).current_dir(folder).args(arguments).read()?;
    }
    let text = format!(
        "[service.{VM}]\nmemory = '256M'\npassthrough = ['storage']\nmanages = ['open', 'signed']
         files = {{ '/Image' = 'Image', '/initrd' = 'initrd', '/sig' = 'sig' }}
         [vm.open]\nmemory = '128M'\nautostart = false\nload_unsigned = true
         [vm.signed]\nmemory = '128M'\nautostart = false\npublic_key = 'key.pub'"
    );
    layout(&text, folder)
}

impl Rig<'_> {
    /// Seconds from `trestlectl start` until the guest is up. The first start is not timed.
    pub fn start_slot(&mut self, slot: &str, options: &str) -> Result<f64> {
        let start = format!(
            "trestlectl start {slot} --kernel /Image --initrd /initrd --cmdline '{BUILT_IN_CMDLINE}' {options}"
        );
        let mut seconds = 0.0;
        for _ in 0..2 {
            let begun = Instant::now();
            self.run(&start)?;
            self.machine.wait_until_up(slot)?;
            seconds = begun.elapsed().as_secs_f64();
            self.run(&format!("trestlectl stop {slot}"))?;
        }
        Ok(seconds)
    }

    /// cyclictest's average and 99.9th percentile, in microseconds. The load is another guest that
    /// computes and reads its disk without a pause, and so keeps the service VM busy too.
    pub fn lateness(&mut self, is_loaded: bool) -> Result<[f64; 2]> {
        const LOAD: &str = "yes >/dev/null & while [ ! -e stop ]; do
            dd if=/dev/vda of=/dev/null bs=4k iflag=direct; done >/dev/null 2>&1 &";
        self.machine.wait_until_up("other")?;
        if is_loaded {
            self.machine.run("other", &format!("rm -f stop; {LOAD}"))?;
        }
        let loops = 1000 * self.bench.seconds;
        let samples = self.run(&format!(
            "cyclictest -q -v -N -m -p 90 -i 1000 -l {loops} >samples; grep -E '^ +0: ' samples"
        ))?;
        if is_loaded {
            self.machine.run("other", ": >stop; killall yes dd; true")?;
        }
        let nanoseconds = samples.lines().filter_map(|line| line.rsplit(':').next());
        let mut samples: Vec<f64> =
            nanoseconds.map(|it| it.trim().parse()).collect::<Result<_, _>>()?;
        anyhow::ensure!(samples.len() > 900, "cyclictest gave {} samples", samples.len());
        samples.sort_by(f64::total_cmp);
        let average = samples.iter().sum::<f64>() / samples.len() as f64;
        Ok([average, samples[samples.len() * 999 / 1000]].map(|it| it / 1000.0))
    }
}
