//! What `list` and `stats` print.

use std::io::{Write, stdout};

use anyhow::Result;
use serde_json::{Map, Value, json};
use service_manifest::DeviceRequest;
use vm_control::{COUNTERS, Report, Verb};

use crate::disk;
use crate::guest::{Guest, state};

fn summary(guest: &Guest, report: &Report) -> Result<Value> {
    let devices = guest
        .0
        .devices
        .iter()
        .enumerate()
        .filter(|(number, _)| report.absent_devices >> number & 1 == 0);
    Ok(json!({
        "name": guest.0.name,
        "state": format!("{:?}", state(report)?).to_lowercase(),
        "memory_mib": report.memory_mebibytes,
        "vcpus": report.vcpus,
        "devices": devices.map(|(number, (kind, _))| format!("{number}:{kind}")).collect::<Vec<_>>(),
    }))
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

pub fn list(guests: &[Guest], as_json: bool) -> Result<()> {
    let rows = guests
        .iter()
        .map(|guest| summary(guest, &guest.tell(Verb::Report)?))
        .collect::<Result<Vec<_>>>()?;
    if as_json {
        return Ok(writeln!(stdout(), "{}", Value::from(rows))?);
    }
    let cells = rows
        .iter()
        .map(|row| ["name", "state", "memory_mib", "vcpus", "devices"].map(|key| plain(&row[key])));
    for [name, state, memory, vcpus, devices] in
        [["NAME", "STATE", "MiB", "VCPUS", "DEVICES"].map(String::from)].into_iter().chain(cells)
    {
        writeln!(stdout(), "{name:<24} {state:<10} {memory:>5} {vcpus:>5}  {devices}")?;
    }
    Ok(())
}

/// Times are in seconds.
pub fn counters(report: &Report) -> impl Iterator<Item = (String, Value)> {
    let named = COUNTERS.iter().map(|name| name.replace('-', "_")).zip(report.counters);
    named.map(|(name, count)| match name.strip_suffix("_ticks") {
        Some(time) => {
            let milliseconds = count * 1000 / report.ticks_per_second;
            (format!("{time}_seconds"), json!(milliseconds as f64 / 1000.0))
        }
        None => (name, count.into()),
    })
}

/// Of each device that this service VM serves. One whose bridge is restarting has no count.
pub fn requests(guest: &Guest) -> impl Iterator<Item = (usize, Option<u64>)> {
    let served = guest.0.devices.iter().enumerate().filter(|(_, (_, is_served))| *is_served);
    served.map(|(number, _)| {
        let status = disk::ask(&format!("{}.{number}", guest.0.name), &DeviceRequest::Status);
        (number, status.ok().map(|status| status.requests))
    })
}

pub fn stats(guest: &Guest, as_json: bool) -> Result<()> {
    let mut stats = Map::from_iter(counters(&guest.tell(Verb::Report)?));
    stats.extend(
        requests(guest).map(|(number, count)| (format!("device_{number}_requests"), json!(count))),
    );
    match as_json {
        true => writeln!(stdout(), "{}", Value::from(stats))?,
        false => {
            stats.iter().try_for_each(|(name, value)| writeln!(stdout(), "{name:<20} {value}"))?
        }
    }
    Ok(())
}
