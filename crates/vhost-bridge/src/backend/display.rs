//! The display that a GPU daemon draws on, through the vhost-user-gpu protocol.
//!
//! It has its own thread, since a daemon may answer nothing else until its pixels are taken.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use vhost::vhost_user::gpu_message::{
    GpuBackendReq as Request, VhostUserGpuHeaderFlag, VirtioGpuRect, VirtioGpuRespDisplayInfo,
};
use vhost::vhost_user::message::FrontendReq;
use vm_memory::ByteValued;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

const VHOST_USER_VERSION: u32 = 1;
const RESPONSE_OK_DISPLAY_INFO: u32 = 0x1101;
/// Blue, green, red and one unused.
const PIXEL_BYTES: u64 = 4;
const FILE_WIDTH: u32 = 1024;
const FILE_HEIGHT: u32 = 768;

pub struct Display {
    channel: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Display {
    /// Hands the daemon on `connection` a channel. A malformed request shuts `connection` down.
    pub fn open(path: &Path, connection: UnixStream) -> Result<Self> {
        let name = path.display().to_string();
        let screen = Screen::open(path).with_context(|| format!("cannot draw on {name}"))?;
        let (channel, theirs) = UnixStream::pair()?;
        // The vhost crate's front end lacks this message.
        let header = [FrontendReq::GPU_SET_SOCKET.into(), VHOST_USER_VERSION, 0];
        connection.send_with_fd(header.as_bytes(), theirs.as_raw_fd()).context("GPU_SET_SOCKET")?;
        let ours = channel.try_clone()?;
        let thread = thread::Builder::new().spawn(move || {
            if let Err(error) = screen.serve(&ours, &ours) {
                let _ = writeln!(io::stderr(), "vhost-bridge: display {name}: {error:#}");
            }
            let _ = connection.shutdown(Shutdown::Both);
        })?;
        Ok(Self { channel, thread: Some(thread) })
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        let _ = self.channel.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Screen {
    file: File,
    width: u32,
    height: u32,
    /// The bytes from one row to the next.
    stride: u64,
}

impl Screen {
    /// A framebuffer device, or else a file that stands for one.
    fn open(path: &Path) -> Result<Self> {
        let may_create = !path.starts_with("/dev");
        // The file may lie in the daemon's folder, where it could leave a link to any other.
        let flags = if may_create { libc::O_NOFOLLOW | libc::O_NONBLOCK } else { 0 };
        let file = File::options()
            .write(true)
            .create(may_create)
            .truncate(false)
            .custom_flags(flags)
            .open(path)?;
        let metadata = file.metadata()?;
        if !metadata.file_type().is_char_device() {
            let stride = u64::from(FILE_WIDTH) * PIXEL_BYTES;
            file.set_len(stride * u64::from(FILE_HEIGHT))?;
            return Ok(Self { file, width: FILE_WIDTH, height: FILE_HEIGHT, stride });
        }
        let (major, minor) = (libc::major(metadata.rdev()), libc::minor(metadata.rdev()));
        let attribute = |name: &str| {
            let text = fs::read_to_string(format!("/sys/dev/char/{major}:{minor}/{name}"));
            text.map(|text| text.trim().to_owned()).context("it is not a framebuffer")
        };
        ensure!(attribute("bits_per_pixel")? == "32", "it does not have 32 bits for each pixel");
        let size = attribute("virtual_size")?;
        let (width, height) = size.split_once(',').context("its size is unreadable")?;
        let stride = attribute("stride")?.parse()?;
        Ok(Self { file, width: width.parse()?, height: height.parse()?, stride })
    }

    /// Returns once the daemon has hung up.
    fn serve(&self, requests: impl Read, mut replies: impl Write) -> Result<()> {
        let mut requests = BufReader::with_capacity(64 << 10, requests);
        while let Ok([code, _flags, size]) = read_words(&mut requests) {
            let mut payload = requests.by_ref().take(size.into());
            let mut reply = |body: &[u8]| {
                let header = [code, VhostUserGpuHeaderFlag::REPLY.bits(), body.len().try_into()?];
                anyhow::Ok(replies.write_all(&[header.as_bytes(), body].concat())?)
            };
            match Request::try_from(code) {
                Ok(Request::GET_PROTOCOL_FEATURES) => reply(0u64.as_bytes())?,
                Ok(Request::GET_DISPLAY_INFO) => reply(self.info().as_slice())?,
                Ok(Request::SCANOUT) => {
                    if let [0, _width, _height] = read_words(&mut payload)? {
                        self.clear()?;
                    }
                }
                Ok(Request::UPDATE) => self.draw(&mut payload)?,
                Ok(
                    Request::SET_PROTOCOL_FEATURES
                    | Request::CURSOR_POS
                    | Request::CURSOR_POS_HIDE
                    | Request::CURSOR_UPDATE,
                ) => {}
                _ => bail!("the daemon's request {code} is not one for a 2D display"),
            }
            io::copy(&mut payload, &mut io::sink())?;
        }
        Ok(())
    }

    fn info(&self) -> VirtioGpuRespDisplayInfo {
        let mut info = VirtioGpuRespDisplayInfo::default();
        info.hdr.type_ = RESPONSE_OK_DISPLAY_INFO;
        info.pmodes[0].r = VirtioGpuRect { x: 0, y: 0, width: self.width, height: self.height };
        info.pmodes[0].enabled = 1;
        info
    }

    fn clear(&self) -> Result<()> {
        let black = vec![0; self.stride.try_into()?];
        let mut rows = 0..u64::from(self.height);
        Ok(rows.try_for_each(|row| self.file.write_all_at(&black, row * self.stride))?)
    }

    /// Leaves out what is off the screen, and never holds more than one of the screen's rows.
    fn draw(&self, update: &mut io::Take<impl Read>) -> Result<()> {
        let [scanout, x, y, width, height] = read_words(update)?.map(u64::from);
        let row_bytes = width * PIXEL_BYTES;
        ensure!(
            row_bytes.checked_mul(height) == Some(update.limit()),
            "an update of {width} by {height} pixels came with {} bytes",
            update.limit()
        );
        let shown_bytes = row_bytes.min(u64::from(self.width).saturating_sub(x) * PIXEL_BYTES);
        if scanout != 0 || shown_bytes == 0 {
            return Ok(());
        }
        let mut pixels = vec![0; shown_bytes.try_into()?];
        for row in y..(y + height).min(self.height.into()) {
            update.read_exact(&mut pixels)?;
            self.file.write_all_at(&pixels, row * self.stride + x * PIXEL_BYTES)?;
            io::copy(&mut update.by_ref().take(row_bytes - shown_bytes), &mut io::sink())?;
        }
        Ok(())
    }
}

fn read_words<const N: usize>(from: &mut impl Read) -> io::Result<[u32; N]> {
    let mut words = [0; N];
    from.read_exact(words.as_mut_bytes()).map(|()| words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(rectangle: [u32; 4], pixels: &[u32]) -> Vec<u32> {
        let size = u32::try_from(20 + 4 * pixels.len()).unwrap();
        [&[Request::UPDATE.into(), 0, size, 0][..], &rectangle, pixels].concat()
    }

    /// What a screen of 3 by 2 pixels shows after these requests.
    fn shown(requests: &[u32]) -> Result<[u32; 6]> {
        let screen = Screen { file: tempfile::tempfile()?, width: 3, height: 2, stride: 12 };
        screen.clear()?;
        screen.serve(requests.as_bytes(), io::sink())?;
        assert_eq!(screen.file.metadata()?.len(), 24);
        Ok(read_words(&mut &screen.file)?)
    }

    #[test]
    fn updates_are_cut_to_the_screen() {
        let requests = [
            update([1, 0, 3, 3], &[1, 2, 3, 4, 5, 6, 7, 8, 9]),
            update([u32::MAX, u32::MAX, 1, 1], &[10]),
            update([0, 0, 0, u32::MAX], &[]),
            update([0, 1, 1, 1], &[11]),
        ];
        assert_eq!(shown(&requests.concat()).unwrap(), [0, 1, 2, 11, 4, 5]);
    }

    #[test]
    fn a_new_mode_clears_the_screen() {
        let mode = vec![Request::SCANOUT.into(), 0, 12, 0, 2, 2];
        assert_eq!(shown(&[update([0, 0, 1, 1], &[1]), mode].concat()).unwrap(), [0; 6]);
    }

    #[test]
    fn malformed_requests_are_refused() {
        assert!(shown(&update([0, 0, 2, 2], &[1])).is_err());
        assert!(shown(&update([0, 0, u32::MAX, u32::MAX], &[1])).is_err());
        assert!(shown(&[Request::DMABUF_UPDATE.into(), 0, 0]).is_err());
    }
}
