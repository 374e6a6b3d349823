//! `trestlectl metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::io::{Write, stdout};

use anyhow::Result;
use vm_control::{State, Verb};

use crate::board::Board;
use crate::guest::{Guest, state};
use crate::status;

/// The samples of each metric, which have to stand together.
#[derive(Default)]
struct Metrics(BTreeMap<String, Vec<String>>);

impl Metrics {
    /// Labels need no escaping, as the planner takes only plain names.
    fn add(&mut self, name: &str, labels: &str, value: impl std::fmt::Display) {
        let name = format!("trestle_{name}");
        let sample = format!("{name}{labels} {value}");
        self.0.entry(name).or_default().push(sample);
    }

    fn add_guest(&mut self, guest: &Guest) -> Result<()> {
        let (name, report) = (&guest.0.name, guest.tell(Verb::Report)?);
        let labels = format!("{{guest=\"{name}\"}}");
        self.add("guest_running", &labels, u8::from(state(&report)? == State::Running));
        self.add("guest_memory_bytes", &labels, u64::from(report.memory_mebibytes) << 20);
        for (counter, value) in status::counters(&report) {
            self.add(&format!("guest_{counter}_total"), &labels, value);
        }
        for (device, requests) in status::requests(guest) {
            let labels = format!("{{guest=\"{name}\",device=\"{device}\"}}");
            requests.inspect(|count| self.add("device_requests_total", &labels, count));
        }
        Ok(())
    }
}

pub fn print(board: Option<&Board>) -> Result<()> {
    let mut metrics = Metrics::default();
    Guest::all()?.iter().try_for_each(|guest| metrics.add_guest(guest))?;
    if let Some((board, version)) = board.zip(board.and_then(Board::version)) {
        metrics.add("board_version", "", version);
        metrics.add("board_confirmed", "", u8::from(board.is_confirmed()?));
    }
    for (name, samples) in metrics.0 {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(stdout(), "# TYPE {name} {kind}\n{}", samples.join("\n"))?;
    }
    Ok(())
}
