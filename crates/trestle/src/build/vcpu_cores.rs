//! Moving each vCPU to its core, in an image that Microkit has written.
//!
//! Microkit 2.4.0 accepts a vCPU's `cpu` attribute and ignores it. Nothing can move a thread once
//! the system runs, so this corrects the records from which the initial task makes the threads.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use system_plan::emit::microkit::Description;

/// Where a thread's record has its core, after the address of its IPC buffer.
const CORE_OFFSET: usize = 8;

/// The parts that we need of what the tool writes with `--capdl-json`.
#[derive(Deserialize)]
struct Spec {
    objects: Vec<NamedObject>,
}

#[derive(Deserialize)]
struct NamedObject {
    name: Option<String>,
    object: serde_json::Value,
}

#[derive(Deserialize)]
struct Thread {
    affinity: u8,
    prio: u8,
    /// Only a vCPU waits to be started.
    resume: bool,
}

impl Thread {
    /// The start of a vCPU's record. The rest is zero: it has no IPC buffer, domain, PC or stack.
    fn record(&self) -> [u8; 40] {
        let mut record = [0; _];
        record[CORE_OFFSET] = self.affinity;
        record[16..18].fill(self.prio);
        record
    }
}

/// The name that Microkit gives to each vCPU's thread, and the core that the vCPU is meant for.
pub fn wanted(description: &Description) -> Vec<(String, u8)> {
    let vms = description.pds.iter().filter_map(|pd| pd.vm.as_ref());
    vms.flat_map(|vm| vm.vcpus.iter().map(|(id, core)| (format!("tcb_{}_{id}", vm.name), *core)))
        .collect()
}

pub fn correct(image: &mut [u8], spec: &[u8], wanted: &[(String, u8)]) -> Result<()> {
    let mut vcpus = Vec::new();
    for NamedObject { name, object } in serde_json::from_slice::<Spec>(spec)?.objects {
        let thread = object.pointer("/Tcb/extra").map(Thread::deserialize).transpose()?;
        let Some(thread) = thread.filter(|thread| !thread.resume) else { continue };
        let found = wanted.iter().find(|(known, _)| Some(known) == name.as_ref());
        vcpus.push((thread, found.context("Microkit has made a vCPU that we do not know")?.1));
    }
    ensure!(vcpus.len() == wanted.len(), "Microkit has not made every vCPU");
    if vcpus.iter().all(|(thread, core)| thread.affinity == *core) {
        return Ok(());
    }
    // The image has the records in the same order, and nothing else may look like one.
    let records = Vec::from_iter(vcpus.iter().map(|(thread, _)| thread.record()));
    let mut places = Vec::new();
    for record in std::collections::BTreeSet::from_iter(&records) {
        places.extend(memchr::memmem::find_iter(image, record).map(|place| (place, record)));
    }
    places.sort();
    let is_as_listed = places.iter().map(|(_, record)| *record).eq(&records);
    ensure!(is_as_listed, "cannot find the vCPUs in Microkit's image, to give them their cores");
    for ((place, _), (_, core)) in places.into_iter().zip(&vcpus) {
        image[place + CORE_OFFSET] = *core;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn corrected(records: usize) -> Result<Vec<u8>> {
        let thread = |name, resume| {
            let extra = json!({ "affinity": 1, "prio": 110, "resume": resume });
            json!({ "name": name, "object": { "Tcb": { "extra": extra } } })
        };
        let other = json!({ "name": "e", "object": "Endpoint" });
        let objects =
            [other, thread("tcb_g_1", false), thread("pd", true), thread("tcb_g_0", false)];
        let spec = json!({ "objects": objects }).to_string();
        let record = Thread { affinity: 1, prio: 110, resume: false }.record();
        let mut image = record.repeat(records);
        correct(&mut image, spec.as_bytes(), &[("tcb_g_0".into(), 1), ("tcb_g_1".into(), 3)])?;
        Ok(image.chunks(record.len()).map(|record| record[CORE_OFFSET]).collect())
    }

    #[test]
    fn each_vcpu_gets_its_own_core_and_an_image_that_differs_is_refused() {
        assert_eq!(corrected(2).unwrap(), [3, 1]);
        assert!(corrected(1).is_err() && corrected(3).is_err());
    }
}
