//! The bridge starts one of these for each queue that it relays.

fn main() -> anyhow::Result<()> {
    backends::relay::run()
}
