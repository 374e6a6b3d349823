//! Showing the VMs' consoles. Only the attached one reaches the terminal as it is; the others come
//! a line at a time, labelled and without control characters, so none can pose as another.

use std::collections::HashMap;
use std::io::Write;

use console_wire::Event;

const MAX_LINE_BYTES: usize = 1024;

pub struct Screen {
    sink: Box<dyn Write + Send>,
    /// Unfinished lines, by label.
    partial: HashMap<String, Vec<u8>>,
    attached: Option<String>,
    is_mid_line: bool,
}

impl Screen {
    pub fn new(sink: impl Write + Send + 'static) -> Self {
        Self { sink: Box::new(sink), partial: HashMap::new(), attached: None, is_mid_line: false }
    }

    pub(super) fn attach(&mut self, label: Option<&str>) {
        self.end_line();
        self.attached = label.map(String::from);
        if let Some((label, prompt)) = label.and_then(|label| self.partial.remove_entry(label)) {
            self.console(&label, &prompt);
        }
    }

    pub(super) fn console(&mut self, label: &str, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let lines = self.lines(label, bytes);
        if self.attached.as_deref() == Some(label) {
            self.write(bytes);
            self.is_mid_line = !bytes.ends_with(b"\n");
        } else {
            let lines = lines.iter().filter(|line| !line.is_empty());
            lines.for_each(|line| self.line(&format!("{label}| {line}")));
        }
    }

    pub(super) fn report(&mut self, label: &str, event: &Event) {
        let vm_runs_on = matches!(
            event,
            Event::Remark(_)
                | Event::WindowUnused { .. }
                | Event::DeviceFailed { .. }
                | Event::LostDevice
        );
        if !vm_runs_on {
            self.finish_console_line(label);
        }
        for line in self.lines(&format!("{label} log"), format!("{event}\n").as_bytes()) {
            self.line(&format!("trestle: {label}: {line}"));
        }
    }

    /// Shows the start of a line whose end will not come.
    fn finish_console_line(&mut self, label: &str) {
        if self.attached.as_deref() == Some(label) {
            self.partial.remove(label);
        } else {
            self.console(label, b"\n");
        }
    }

    /// The lines that `bytes` completes.
    fn lines(&mut self, label: &str, bytes: &[u8]) -> Vec<String> {
        let partial = self.partial.entry(label.into()).or_default();
        let mut lines = Vec::new();
        for &byte in bytes {
            partial.push(byte);
            if byte == b'\n' || partial.len() == MAX_LINE_BYTES {
                let text = String::from_utf8_lossy(partial);
                let text = strip_ansi_escapes::strip_str(text.replace('\t', " "));
                lines.push(text.replace(char::is_control, ""));
                partial.clear();
            }
        }
        lines
    }

    pub(super) fn line(&mut self, line: &str) {
        self.end_line();
        // A terminal with a VM attached is in raw mode.
        let end = if self.attached.is_some() { "\r\n" } else { "\n" };
        self.write(format!("{line}{end}").as_bytes());
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.is_mid_line) {
            self.write(b"\r\n");
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        // A system keeps running, and shuts down cleanly, when nobody is watching.
        _ = self.sink.write_all(bytes).and_then(|()| self.sink.flush());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(attached: Option<&str>, event: Event) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut screen = Screen::new(file.reopen().unwrap());
        screen.attach(attached);
        screen.console("guest", b"last");
        screen.report("guest", &event);
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn an_unfinished_line_is_shown_once_before_its_vm_ends() {
        assert_eq!(shown(None, Event::Crashed), "guest| last\ntrestle: guest: crashed\n");
        assert_eq!(shown(Some("guest"), Event::Crashed), "last\r\ntrestle: guest: crashed\r\n");
    }

    #[test]
    fn a_remark_does_not_split_a_line() {
        assert_eq!(shown(None, Event::remark("note")), "trestle: guest: note\n");
    }
}
