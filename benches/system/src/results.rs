//! The samples of a run, and what follows from them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::rows::Row;
use crate::subject::Subject;
use crate::target::{Base, Target, Verdict};

#[derive(Default)]
pub struct Results {
    pub method: String,
    /// In the order in which they were taken.
    samples: BTreeMap<&'static str, BTreeMap<Subject, Vec<f64>>>,
}

pub fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut samples = samples.to_vec();
    samples.sort_by(f64::total_cmp);
    samples
}

pub fn median(samples: &[f64]) -> f64 {
    let samples = sorted(samples);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

impl Results {
    pub fn add(&mut self, row: &'static str, subject: Subject, value: f64) {
        self.samples.entry(row).or_default().entry(subject).or_default().push(value);
    }

    pub fn samples(&self, row: &str, subject: Subject) -> Option<&[f64]> {
        Some(self.samples.get(row)?.get(&subject)?)
    }

    /// The median over the turns, as the host's speed changes less within a turn than between them.
    pub fn ratio(&self, row: &Row, subject: Subject, base: Base) -> Option<f64> {
        let ours = self.samples(row.name, subject)?;
        let theirs = match base {
            Base::Unit => return Some(median(ours)),
            Base::Subject(other) => self.samples(row.name, other)?,
            Base::Row(other) => self.samples(other, subject)?,
        };
        Some(median(&Vec::from_iter(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs))))
    }

    /// None if the subject or the target's base was not measured.
    pub fn verdict(&self, row: &Row, subject: Subject, target: Target) -> Option<Verdict> {
        let reached = self.ratio(row, subject, target.base)?;
        Some(Verdict { target, reached, is_rate: row.is_rate() })
    }

    /// Names each figure that misses what it must reach.
    pub fn misses(&self, rows: &[Row]) -> Vec<String> {
        let musts = rows.iter().flat_map(|row| row.musts.iter().map(move |must| (row, must)));
        let missed = musts.filter(|&(row, &(subject, target))| {
            self.verdict(row, subject, target).is_some_and(|verdict| !verdict.is_met())
        });
        missed.map(|(row, (subject, _))| format!("{} on {subject}", row.name)).collect()
    }

    pub fn json(&self) -> String {
        let table = |value: fn(&[f64]) -> Value| -> Value {
            let by_subject = |subjects: &BTreeMap<Subject, Vec<f64>>| -> Value {
                subjects
                    .iter()
                    .map(|(subject, samples)| (subject.to_string(), value(samples)))
                    .collect()
            };
            self.samples.iter().map(|(row, subjects)| (*row, by_subject(subjects))).collect()
        };
        let (rows, samples) =
            (table(|samples| json!(median(samples))), table(|samples| json!(sorted(samples))));
        format!("{:#}\n", json!({ "rows": rows, "samples": samples, "method": self.method }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{chart, report, rows};

    /// Turn by turn, `trestle` has 1, 1.8 and 1.9 times the figure of `kvm`.
    fn results() -> Results {
        let mut results = Results::default();
        for row in ["tcp-tx", "tcp-rx", "timer"] {
            for (ours, theirs) in [(100.0, 100.0), (360.0, 200.0), (95.0, 50.0)] {
                results.add(row, Subject::Trestle, ours);
                results.add(row, Subject::Kvm, theirs);
            }
        }
        results
    }

    #[test]
    fn verdicts_compare_turn_by_turn_and_know_which_way_is_better() {
        let text = report::text(&results(), &rows::all());
        for verdict in [
            "met: 1.80 for ≥ 1.6 × kvm",
            "MISSED: 1.80 for ≥ 2 × kvm",
            "MISSED: 1.80 for ≤ 1 × kvm",
        ] {
            assert!(text.contains(verdict), "{text}");
        }
        assert_eq!(results().misses(&rows::all()), ["tcp-rx on trestle", "timer on trestle"]);
    }

    #[test]
    fn json_has_medians_and_sorted_samples() {
        let json: Value = serde_json::from_str(&results().json()).unwrap();
        assert_eq!(json["rows"]["timer"]["trestle"], 100.0);
        assert_eq!(json["samples"]["timer"]["trestle"], json!([95.0, 100.0, 360.0]));
    }

    #[test]
    fn the_chart_draws_a_longer_time_as_a_lower_speed() {
        let svg = chart::svg(&results(), &rows::all());
        assert_eq!([">1.80<", ">0.56<"].map(|label| svg.matches(label).count()), [2, 1], "{svg}");
    }
}
