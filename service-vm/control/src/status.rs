//! What `list` and `stats` print.

use std::io::{Write, stdout};

use anyhow::Result;
use serde_json::{Map, Value, json};
use service_manifest::DeviceRequest;
use vm_control::{COUNTERS, Report, Verb};

use crate::board::{Board, Bundles};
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

/// Adds which version the guest runs, or last ran. Returns the same in words.
fn add_versions(row: &mut Value, guest: &Guest, report: &Report, board: &Board) -> Result<String> {
    let bundles = Bundles::of(board, &guest.0.name)?.map(|it| it.all()).unwrap_or_default();
    let (image, version) = match (report.is_loaded, report.label) {
        (0, _) => ("system", board.version()),
        (_, 0) => ("files", None),
        (_, version) => ("bundle", Some(version)),
    };
    (row["image"], row["version"]) = (image.into(), version.into());
    let described = bundles.iter().map(|(version, it)| json!({ "version": version, "state": it }));
    row["bundles"] = described.collect();
    let runs = version.map_or(image.into(), |version| format!("{image} {version}"));
    let add = |text: String, &(other, state): &(u64, &str)| match state {
        "confirmed" => text,
        "on trial" if Some(other) == version => format!("{text} {state}"),
        _ => format!("{text}; {other} {state}"),
    };
    Ok(bundles.iter().fold(runs, add))
}

pub fn list(guests: &[Guest], board: Option<&Board>, as_json: bool) -> Result<()> {
    let board = board.filter(|board| board.version().is_some());
    let line = |[name, state, memory, vcpus, devices]: [&str; 5], runs: Option<&str>| {
        let runs = runs.map(|runs| format!("{runs:<22}  ")).unwrap_or_default();
        format!("{name:<24} {state:<10} {memory:>5} {vcpus:>5}  {runs}{devices}\n")
    };
    let mut text = line(["NAME", "STATE", "MiB", "VCPUS", "DEVICES"], board.map(|_| "RUNS"));
    let mut rows = Vec::new();
    for guest in guests {
        let report = guest.tell(Verb::Report)?;
        let mut row = summary(guest, &report)?;
        let runs = board.map(|board| add_versions(&mut row, guest, &report, board)).transpose()?;
        let cells = ["name", "state", "memory_mib", "vcpus", "devices"].map(|key| plain(&row[key]));
        text += &line(cells.each_ref().map(String::as_str), runs.as_deref());
        rows.push(row);
    }
    let text = if as_json { format!("{}\n", Value::from(rows)) } else { text };
    Ok(stdout().write_all(text.as_bytes())?)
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
