//! `cargo xtask bench`: the same workloads on each subject, side by side in one run.

mod board;
mod crowd;
mod namespace;
mod new_disks;
mod programs;
mod report;
mod rig;
mod rows;
mod scenes;
mod subject;
mod workloads;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use report::Results;
use rig::{Bench, Mode};
use subject::Subject;
use trestle::status::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// Measure only these rows
    #[arg(long, value_name = "ROW", value_delimiter = ',', value_parser = PossibleValuesParser::new(rows::all().into_iter().map(|row| row.name)))]
    only: Vec<String>,
    /// Measure only these subjects
    #[arg(long, value_enum, value_delimiter = ',')]
    subject: Vec<Subject>,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// How many boots each median is taken over
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    boots: u32,
    /// How long each timed workload runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    #[command(flatten)]
    board: board::Arguments,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let mut rows = rows::all();
        rows.retain(|row| self.only.is_empty() || self.only.iter().any(|name| name == row.name));
        // A file that cannot be written should fail now, and not after half an hour.
        self.save(&Results::default())?;
        let results = match self.board.serial {
            Some(_) => self.board.measure(&rows, self.boots, self.seconds)?,
            None => self.measure(&rows)?,
        };
        self.save(&results)?;
        print!("{}", results.text(&rows));
        Ok(0)
    }

    fn save(&self, results: &Results) -> Result<()> {
        let write = |file: &PathBuf| {
            std::fs::write(file, results.json()).with_context(|| file.display().to_string())
        };
        self.json.as_ref().map_or(Ok(()), write)
    }

    fn measure(&self, rows: &[rows::Row]) -> Result<Results> {
        let (bench, mut results) = (Bench::set_up(self.seconds)?, Results::default());
        results.method =
            format!("{}, {} boots, {} s a workload", bench.emulator()?, self.boots, self.seconds);
        // Subjects take turns, so that a drift in the host's speed falls on all of them alike.
        for boot in 1..=self.boots {
            for mode in Mode::ALL.into_iter().filter(|&mode| !mode.is_counted() || boot == 1) {
                let subjects = Subject::ALL
                    .iter()
                    .filter(|it| self.subject.is_empty() || self.subject.contains(it));
                for &subject in subjects {
                    let mut wanted = rows
                        .iter()
                        .filter(|row| row.mode == mode && row.subjects.contains(&subject))
                        .peekable();
                    if wanted.peek().is_none() {
                        continue;
                    }
                    let mut rig = bench
                        .boot(subject, mode)
                        .with_context(|| format!("cannot boot {subject}"))?;
                    for row in wanted {
                        let value = rig
                            .measure(row)
                            .with_context(|| format!("{} on {subject}", row.name))?;
                        say(format_args!(
                            "boot {boot}: {} on {subject}: {value:.2} {}",
                            row.name, row.unit
                        ));
                        results.add(row.name, subject, value);
                    }
                    self.save(&results)?;
                }
            }
        }
        Ok(results)
    }
}
