//! Reading a stream that may be compressed.

use std::io::{self, Cursor, Read};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;
use volumes::Format;

use crate::host::process::Background;
use crate::host::tools::{self, BZIP2, XZ, ZSTD};
use crate::status::Step;

pub const DAMAGED: &str = "it is damaged or cut short";

/// Returns the format, and the whole stream again.
pub fn identify<R: Read>(mut stream: R) -> io::Result<(Format, impl Read + use<R>)> {
    let mut start = Vec::new();
    stream.by_ref().take(512).read_to_end(&mut start)?;
    Ok((Format::of("".as_ref(), &start), Cursor::new(start).chain(stream)))
}

/// Gives `consume` the contents. What it leaves is read too, as a checksum comes last.
pub fn read(
    packed: impl Read + Send,
    step: &mut Step,
    consume: impl FnOnce(&mut dyn Read, &mut Step) -> Result<()>,
) -> Result<()> {
    let whole = |contents: &mut dyn Read, step: &mut Step| {
        consume(contents, step)?;
        io::copy(contents, &mut io::sink()).map(drop).context(DAMAGED)
    };
    let (format, mut packed) = identify(packed)?;
    let (tool, options) = match format {
        Format::Raw => return whole(&mut packed, step),
        Format::Gzip => return whole(&mut MultiGzDecoder::new(packed), step),
        Format::Xz => (XZ, &["--threads=0"][..]),
        Format::Zstd => (ZSTD, &["--long=31"][..]),
        Format::Bzip2 => (BZIP2, &[][..]),
        format => bail!("it is a {format} file, and not a tar archive"),
    };
    let mut command = tools::on_need(tool, step)?;
    command.args(["--decompress", "--stdout"]).args(options);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    std::thread::scope(|scope| {
        // Dropped before the scope ends, so that a failure here ends the thread too.
        let mut child =
            Background(command.spawn().with_context(|| format!("cannot run {}", tool.0))?);
        let mut input = child.0.stdin.take().expect("it is piped");
        scope.spawn(move || io::copy(&mut packed, &mut input));
        whole(&mut child.0.stdout.take().expect("it is piped"), step)?;
        let errors = io::read_to_string(child.0.stderr.take().expect("it is piped"))?;
        ensure!(child.0.wait()?.success(), "{DAMAGED} ({})", errors.trim());
        Ok(())
    })
}
