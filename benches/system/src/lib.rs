//! `cargo xtask bench`: the same workloads on each subject, side by side in one run.

mod board;
mod chart;
mod crowd;
mod namespace;
mod new_disks;
mod programs;
mod report;
mod results;
mod rig;
mod rows;
mod scenes;
mod subject;
mod target;
mod workloads;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use results::Results;
use rig::{Bench, Mode};
use subject::Subject;
use trestle::host::files::write;
use trestle::status::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// Measure every row on every subject, which takes over an hour
    #[arg(long, conflicts_with = "only")]
    all: bool,
    /// Measure only these rows
    #[arg(long, value_name = "ROW", value_delimiter = ',', value_parser = PossibleValuesParser::new(rows::all().into_iter().map(|row| row.name)))]
    only: Vec<String>,
    /// Measure only these subjects
    #[arg(long, value_enum, value_delimiter = ',')]
    subject: Vec<Subject>,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the headline rows here, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// How many boots each median is taken over
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    boots: u32,
    /// How often each workload is timed in a boot
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    turns: u32,
    /// How long each timed workload runs
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    #[command(flatten)]
    board: board::Arguments,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let rows = self.chosen_rows();
        // A file that cannot be written should fail now, and not after half an hour.
        self.save(&Results::default(), &rows)?;
        let results = match self.board.serial {
            Some(_) => self.board.measure(&rows, self.boots, self.seconds)?,
            None => self.measure(&rows)?,
        };
        self.save(&results, &rows)?;
        print!("{}", report::text(&results, &rows));
        let misses = results.misses(&rows);
        ensure!(misses.is_empty(), "short of what they must reach: {}", misses.join(", "));
        Ok(0)
    }

    /// Each with the subjects that are chosen for it.
    fn chosen_rows(&self) -> Vec<rows::Row> {
        let is_headline_run = !self.all && self.only.is_empty() && self.board.serial.is_none();
        let mut rows = rows::all();
        rows.retain(|row| row.is_headline || !is_headline_run);
        rows.retain(|row| self.only.is_empty() || self.only.iter().any(|name| name == row.name));
        let is_chosen = |subject: &Subject| match self.subject.as_slice() {
            [] => !is_headline_run || Subject::HEADLINE.contains(subject),
            named => named.contains(subject),
        };
        rows.iter_mut().for_each(|row| row.subjects.retain(is_chosen));
        rows
    }

    fn save(&self, results: &Results, rows: &[rows::Row]) -> Result<()> {
        let files = [(&self.json, results.json()), (&self.chart, chart::svg(results, rows))];
        files
            .into_iter()
            .try_for_each(|(file, text)| file.iter().try_for_each(|it| write(it, &text)))
    }

    fn measure(&self, rows: &[rows::Row]) -> Result<Results> {
        let (bench, mut results) = (Bench::set_up(self.seconds)?, Results::default());
        let Self { boots, turns, seconds, .. } = *self;
        results.method = format!(
            "{}, {boots} boots, {turns} turns in each, {seconds} s a turn",
            bench.emulator()?
        );
        for boot in 1..=boots {
            for mode in Mode::ALL.into_iter().filter(|&mode| !mode.is_counted() || boot == 1) {
                let in_mode = Vec::from_iter(rows.iter().filter(|row| row.mode == mode));
                for group in Subject::GROUPS {
                    let has_rows =
                        |it: &Subject| in_mode.iter().any(|row| row.subjects.contains(it));
                    let subjects = Vec::from_iter(group.iter().copied().filter(has_rows));
                    let together = if mode == Mode::Timed { group.len() } else { 1 };
                    for subjects in subjects.chunks(together) {
                        self.compare(&bench, (subjects, mode), &in_mode, &mut results)?;
                        self.save(&results, rows)?;
                    }
                }
            }
        }
        Ok(results)
    }

    /// The subjects take turns at each row, so that a change in the host's speed falls on all alike.
    fn compare(
        &self,
        bench: &Bench,
        (subjects, mode): (&[Subject], Mode),
        rows: &[&rows::Row],
        results: &mut Results,
    ) -> Result<()> {
        let boot = |&subject: &Subject| {
            let rig =
                bench.boot(subject, mode).with_context(|| format!("cannot boot {subject}"))?;
            rig.freeze().map(|()| rig)
        };
        let mut rigs = subjects.iter().map(boot).collect::<Result<Vec<_>>>()?;
        // Turn 0 only has QEMU translate the workload.
        let turns = if mode == Mode::Timed { 0..=self.turns } else { 1..=1 };
        for (row, turn) in rows.iter().flat_map(|row| turns.clone().map(move |turn| (row, turn))) {
            for rig in rigs.iter_mut().filter(|rig| row.subjects.contains(&rig.subject)) {
                let (name, subject) = (row.name, rig.subject);
                let value = rig.measure(row).with_context(|| format!("{name} on {subject}"))?;
                rig.freeze()?;
                if turn != 0 {
                    say(format_args!("{name} on {subject}: {value:.2} {}", row.unit));
                    results.add(name, subject, value);
                }
            }
        }
        Ok(())
    }
}
