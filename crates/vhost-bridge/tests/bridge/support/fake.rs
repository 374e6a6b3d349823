//! A scripted backend that records the messages on its socket. It shares no codec with the bridge.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use sel4_virt_sys::feature;
use service_manifest::ServedDevice;
use vhost::vhost_user::message::FrontendReq as Request;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::{FromBytes, IntoBytes};

use super::{PATIENCE, Rig, stand_in};

pub const PROTOCOL_FEATURES: u64 = 1 << 30;
/// MQ, REPLY_ACK, BACKEND_REQ and CONFIG.
pub const PROTOCOL: u64 = 1 << 0 | 1 << 3 | 1 << 5 | 1 << 9;
const VERSION: u32 = 1;
const REPLY: u32 = 4;
const NEED_REPLY: u32 = 8;
const CONFIG_CHANGE: u32 = 2;
const CONFIG_HEADER: usize = 12;

pub struct State {
    pub features: u64,
    pub protocol: u64,
    pub config: [u8; 64],
    /// Reads this request and says nothing.
    pub mute_at: Option<Request>,
    /// What the latest connection has carried.
    pub messages: Vec<(Request, Vec<u8>)>,
    pub kick: Option<File>,
    connection: Option<UnixStream>,
    requests: Option<UnixStream>,
}

pub struct Fake(Arc<Mutex<State>>);

/// A custom device with the default fake behind it.
pub fn device() -> (Rig, Fake) {
    device_with(stand_in(8), |_| {})
}

pub fn device_with(device: ServedDevice, script: impl FnOnce(&mut State)) -> (Rig, Fake) {
    let mut rig = Rig::new();
    let fake = Fake::listen(&rig);
    script(&mut fake.state());
    rig.serve(device, PATIENCE);
    (rig, fake)
}

impl Fake {
    pub fn listen(rig: &Rig) -> Self {
        let listener = UnixListener::bind(rig.directory.path().join("fake.sock")).unwrap();
        let state = Arc::new(Mutex::new(State {
            features: feature::VERSION_1 | PROTOCOL_FEATURES,
            protocol: PROTOCOL,
            config: [0; _],
            mute_at: None,
            messages: Vec::new(),
            kick: None,
            connection: None,
            requests: None,
        }));
        let fake = Self(state.clone());
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let fake = Self(state.clone());
                fake.state().messages.clear();
                fake.state().connection = connection.try_clone().ok();
                thread::spawn(move || while fake.answer(&connection).is_some() {});
            }
        });
        fake
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state().messages.iter().map(|message| message.0).collect()
    }

    /// The body of the latest such request.
    pub fn body<T: FromBytes>(&self, request: Request) -> T {
        let state = self.state();
        let (_, body) = state.messages.iter().rfind(|message| message.0 == request).unwrap();
        T::read_from_prefix(body).ok().unwrap().0
    }

    pub fn hang_up(&self) {
        self.state().connection.take().unwrap().shutdown(Shutdown::Both).unwrap();
    }

    /// Returns the bridge's acknowledgement.
    pub fn announce_config_change(&self) -> [u32; 5] {
        let mut channel = self.state().requests.as_ref().unwrap().try_clone().unwrap();
        channel.set_read_timeout(Some(PATIENCE)).unwrap();
        channel.write_all([CONFIG_CHANGE, VERSION | NEED_REPLY, 0].as_bytes()).unwrap();
        let mut reply = [0; 5];
        channel.read_exact(reply.as_mut_bytes()).unwrap();
        reply
    }

    fn answer(&self, mut connection: &UnixStream) -> Option<()> {
        let mut header = [0u32; 3];
        let (_, file) = connection.recv_with_fd(header.as_mut_bytes()).ok()?;
        let [code, flags, len] = header;
        let request = Request::try_from(code).ok()?;
        let mut body = vec![0; len as usize];
        connection.read_exact(&mut body).ok()?;

        let mut state = self.state();
        state.messages.push((request, body.clone()));
        if state.mute_at == Some(request) {
            return Some(());
        }
        match request {
            Request::SET_BACKEND_REQ_FD => state.requests = Some(OwnedFd::from(file?).into()),
            Request::SET_VRING_KICK => state.kick = file,
            Request::SET_CONFIG => {
                let (offset, bytes) = (usize::from(body[0]), &body[CONFIG_HEADER..]);
                state.config[offset..][..bytes.len()].copy_from_slice(bytes);
            }
            _ => {}
        }
        let reply = match request {
            Request::GET_FEATURES => state.features.as_bytes().to_vec(),
            Request::GET_PROTOCOL_FEATURES => state.protocol.as_bytes().to_vec(),
            Request::GET_VRING_BASE => body,
            Request::GET_CONFIG => {
                [&body[..CONFIG_HEADER], &state.config[..body.len() - CONFIG_HEADER]].concat()
            }
            _ if flags & NEED_REPLY != 0 => vec![0; 8],
            _ => return Some(()),
        };
        let header = [code, VERSION | REPLY, reply.len().try_into().unwrap()];
        connection.write_all(&[header.as_bytes(), &reply].concat()).ok()
    }
}
