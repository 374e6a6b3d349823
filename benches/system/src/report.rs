//! The results, as tables, a chart and JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::rows::{Bound, Row};
use crate::subject::Subject;

const BAR_WIDTH: f64 = 40.0;

#[derive(Default)]
pub struct Results {
    pub method: String,
    samples: BTreeMap<&'static str, BTreeMap<Subject, Vec<f64>>>,
}

fn median(samples: &[f64]) -> f64 {
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

/// Half the range, as a share of the median.
fn spread(samples: &[f64]) -> f64 {
    (samples[samples.len() - 1] - samples[0]) / 2.0 / median(samples)
}

fn figure(value: f64) -> String {
    let decimals = [10.0, 100.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

impl Results {
    pub fn add(&mut self, row: &'static str, subject: Subject, value: f64) {
        let samples = self.samples.entry(row).or_default().entry(subject).or_default();
        samples.push(value);
        samples.sort_by(f64::total_cmp);
    }

    fn median(&self, row: &Row, subject: Subject) -> Option<f64> {
        Some(median(self.samples.get(row.name)?.get(&subject)?))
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
            (table(|samples| json!(median(samples))), table(|samples| json!(samples)));
        format!("{:#}\n", json!({ "rows": rows, "samples": samples, "method": self.method }))
    }

    /// Markdown.
    pub fn text(&self, rows: &[Row]) -> String {
        let rows: Vec<&Row> =
            rows.iter().filter(|row| self.samples.contains_key(row.name)).collect();
        let mut tables = Vec::from(Subject::GROUPS.map(|subjects| self.table(&rows, subjects)));
        tables.extend([self.targets(&rows), self.chart(&rows)]);
        format!("{}. Medians ± half the range.\n\n{}", self.method, tables.join("\n"))
    }

    fn table(&self, rows: &[&Row], subjects: &[Subject]) -> String {
        let header = subjects.iter().map(Subject::to_string);
        let lines = rows.iter().filter_map(|row| {
            let cell = |subject| match self.samples[row.name].get(subject).map(Vec::as_slice) {
                None => String::new(),
                Some([only]) => figure(*only),
                Some(samples) => {
                    format!("{} ±{:.0}%", figure(median(samples)), 100.0 * spread(samples))
                }
            };
            let cells: Vec<String> = subjects.iter().map(cell).collect();
            let is_measured = cells.iter().any(|cell| !cell.is_empty());
            is_measured.then(|| [vec![row.name.into(), row.unit.into()], cells].concat())
        });
        markdown(["Row".into(), "Unit".into()].into_iter().chain(header).collect(), lines.collect())
    }

    fn ratio(&self, row: &Row, subject: Subject, base: Option<Subject>) -> Option<f64> {
        Some(self.median(row, subject)? / base.map_or(Some(1.0), |base| self.median(row, base))?)
    }

    fn verdict(&self, row: &Row, subject: Subject, (factor, base): Bound) -> Option<String> {
        self.ratio(row, subject, base).map(|ratio| {
            let (is_met, sign) =
                if row.is_rate() { (ratio >= factor, "≥") } else { (ratio <= factor, "≤") };
            let base = base.map_or(String::new(), |base| format!(" × {base}"));
            format!(
                "{}: {ratio:.2} for {sign} {factor}{base}",
                if is_met { "met" } else { "MISSED" }
            )
        })
    }

    fn targets(&self, rows: &[&Row]) -> String {
        let lines = rows.iter().flat_map(|row| {
            let main = row.targets.map(|[must, goal]| (Subject::Trestle, must, Some(goal)));
            let others = row.musts.iter().map(|&(subject, must)| (subject, must, None));
            main.into_iter().chain(others).filter_map(|(subject, must, goal)| {
                let must = self.verdict(row, subject, must)?;
                let goal = goal.and_then(|goal| self.verdict(row, subject, goal));
                Some(vec![row.name.into(), subject.to_string(), must, goal.unwrap_or_default()])
            })
        });
        markdown(["Row", "Subject", "Must reach", "Goal"].map(String::from).into(), lines.collect())
    }

    /// Each rate that has a target, as a share of native.
    fn chart(&self, rows: &[&Row]) -> String {
        let mut chart = String::new();
        for row in rows.iter().filter(|row| row.is_rate() && row.targets.is_some()) {
            let mut label = row.name;
            for subject in [Subject::Kvm, Subject::Trestle, Subject::TrestleWindow] {
                let Some(share) = self.ratio(row, subject, Some(Subject::Native)) else { continue };
                let cells = (0..80).take_while(|&cell| f64::from(cell) + 0.5 < share * BAR_WIDTH);
                let bar: String = cells.map(|_| '█').collect();
                chart += &format!(
                    "    {:<14}{subject:<15}{bar} {share:.2} × native\n",
                    std::mem::take(&mut label)
                );
            }
        }
        chart
    }
}

fn markdown(header: Vec<String>, lines: Vec<Vec<String>>) -> String {
    if lines.is_empty() {
        return String::new();
    }
    let width = |column: usize| {
        lines.iter().chain([&header]).map(|line| line[column].chars().count()).max()
    };
    let widths: Vec<usize> = (0..header.len()).filter_map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    let line = |cells: &Vec<String>| {
        let padded = cells.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} "));
        padded.collect::<String>() + "|\n"
    };
    [&header, &rule].into_iter().chain(&lines).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts_use_medians_and_know_which_way_is_better() {
        let mut results = Results::default();
        for row in ["tcp-rx", "timer"] {
            [1.0, 300.0, 150.0]
                .into_iter()
                .for_each(|value| results.add(row, Subject::Trestle, value));
            results.add(row, Subject::Kvm, 100.0);
        }
        let text = results.text(&crate::rows::all());
        for verdict in
            ["met: 1.50 for ≥ 1 × kvm", "MISSED: 1.50 for ≥ 2 × kvm", "MISSED: 1.50 for ≤ 1 × kvm"]
        {
            assert!(text.contains(verdict), "{text}");
        }
        assert_eq!(
            serde_json::from_str::<Value>(&results.json()).unwrap()["rows"]["timer"]["trestle"],
            150.0
        );
    }
}
