//! The results as tables, in Markdown.

use crate::results::{Results, median, sorted};
use crate::rows::Row;
use crate::subject::Subject;

/// Half the range, as a share of the median.
fn spread(samples: &[f64]) -> f64 {
    let samples = sorted(samples);
    (samples[samples.len() - 1] - samples[0]) / 2.0 / median(&samples)
}

fn figure(value: f64) -> String {
    let decimals = [10.0, 100.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub fn text(results: &Results, rows: &[Row]) -> String {
    let figures = Subject::GROUPS.map(|subjects| figures(results, rows, subjects));
    let tables = figures.into_iter().chain([targets(results, rows)]).filter(|it| !it.is_empty());
    let tables = Vec::from_iter(tables).join("\n");
    format!("{}. Medians ± half the range.\n\n{tables}", results.method)
}

fn figures(results: &Results, rows: &[Row], subjects: &[Subject]) -> String {
    let has_figures =
        |&it: &Subject| rows.iter().any(|row| results.samples(row.name, it).is_some());
    let subjects = Vec::from_iter(subjects.iter().copied().filter(has_figures));
    let header = subjects.iter().map(Subject::to_string);
    let lines = rows.iter().filter_map(|row| {
        let cell = |&subject| match results.samples(row.name, subject) {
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

fn targets(results: &Results, rows: &[Row]) -> String {
    let lines = rows.iter().flat_map(|row| {
        row.musts.iter().filter_map(move |&(subject, must)| {
            let must = results.verdict(row, subject, must)?;
            let goal = row.goal.filter(|_| subject == Subject::Trestle);
            let goal = goal.and_then(|goal| results.verdict(row, subject, goal));
            let goal = goal.map(|verdict| verdict.to_string()).unwrap_or_default();
            Some(vec![row.name.into(), subject.to_string(), must.to_string(), goal])
        })
    });
    markdown(["Row", "Subject", "Must reach", "Goal"].map(String::from).into(), lines.collect())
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
