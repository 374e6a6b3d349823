//! A bar chart of Trestle's speed as a factor of KVM's, in SVG.

use crate::results::Results;
use crate::rows::Row;
use crate::subject::Subject;
use crate::target::Base;

const BARS: [(Subject, &str, &str); 2] = [
    (Subject::TrestleWindow, "#1f6fb2", "Trestle's default"),
    (Subject::Trestle, "#9cc3e4", "shared_memory = \"all\""),
];
// In pixels.
const WIDTH: f64 = 640.0;
const LEFT: f64 = 120.0;
const LONGEST_BAR: f64 = 470.0;
const TOP: f64 = 64.0;
const BAR_HEIGHT: f64 = 13.0;
const ROW_HEIGHT: f64 = 34.0;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{words}</text>\n")
}

fn bar(x: f64, y: f64, length: f64, colour: &str, label: &str) -> String {
    format!(
        "<rect x='{x:.0}' y='{y:.0}' width='{length:.0}' height='{BAR_HEIGHT}' fill='{colour}'/>\n"
    ) + &text(x + length + 4.0, y + BAR_HEIGHT - 2.0, "start", label)
}

fn speed(results: &Results, row: &Row, subject: Subject) -> Option<f64> {
    let ratio = results.ratio(row, subject, Base::Subject(Subject::Kvm))?;
    Some(if row.is_rate() { ratio } else { ratio.recip() })
}

pub fn svg(results: &Results, rows: &[Row]) -> String {
    let speeds = |row| BARS.map(|(subject, ..)| speed(results, row, subject));
    let lines = rows.iter().filter(|row| row.is_headline).map(|row| (row.name, speeds(row)));
    let lines = Vec::from_iter(lines.filter(|(_, speeds)| speeds.iter().any(Option::is_some)));
    let fastest =
        lines.iter().flat_map(|(_, speeds)| speeds).flatten().copied().fold(2.0, f64::max);
    let scale = LONGEST_BAR / fastest;

    let mut body = text(LEFT, 20.0, "start", "Speed as a factor of KVM's, on an emulated board");
    for ((_, colour, name), x) in BARS.into_iter().zip([LEFT, LEFT + 160.0]) {
        body += &bar(x, 32.0, BAR_HEIGHT, colour, name);
    }
    let mut y = TOP;
    for (name, speeds) in lines {
        body += &text(LEFT - 8.0, y + BAR_HEIGHT + 4.0, "end", name);
        for (((_, colour, _), speed), y) in BARS.into_iter().zip(speeds).zip([y, y + BAR_HEIGHT]) {
            body.extend(speed.map(|it| bar(LEFT, y, it * scale, colour, &format!("{it:.2}"))));
        }
        y += ROW_HEIGHT;
    }
    let (kvm, height) = (LEFT + scale, y + 24.0);
    body +=
        &format!("<path d='M{kvm:.0} {}V{y}' stroke='#c33' stroke-opacity='0.6'/>\n", TOP - 6.0);
    body += &text(kvm, y + 14.0, "middle", "KVM");
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
