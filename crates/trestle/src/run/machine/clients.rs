//! The run's side of `trestle exec` and `trestle cp`. Each connection is a session of one VM's agent.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use console_wire::agent::{self, MAIN_SESSION, Reply, Request, Session};

use super::{Event, Machine, Phase};
use crate::run::control::{self, Answer, Listener};

pub(in crate::run) enum ClientEvent {
    Opened { vm: String, answers: Sender<Answer> },
    Asked(Request),
    Closed,
}

pub(super) struct Client {
    port: usize,
    answers: Sender<Answer>,
    /// What it has asked, until its VM is up.
    held: Option<Vec<Request>>,
}

impl Machine {
    /// From now on, every wait also serves those who connect.
    pub fn serve_clients(&self, listener: Listener) {
        let events = self.sender.clone();
        thread::spawn(move || {
            for (session, stream) in (MAIN_SESSION + 1..).zip(listener.own_users_connections()) {
                let events = events.clone();
                thread::spawn(move || {
                    converse(&stream, |it| _ = events.send(Event::Client(session, it)))
                });
            }
        });
    }

    pub(super) fn hear_client(&mut self, session: Session, event: ClientEvent) {
        match (event, self.clients.get_mut(&session)) {
            (ClientEvent::Opened { vm, answers }, _) => match self.port_with_agent(&vm) {
                Ok(port) => {
                    _ = self.clients.insert(session, Client { port, answers, held: Some(vec![]) })
                }
                Err(refusal) => _ = answers.send(Err(refusal)),
            },
            // On any other network, that address is somebody else's.
            (ClientEvent::Asked(Request::Offer { .. }), Some(client))
                if !self.ports[client.port].member.reaches_host => {}
            (ClientEvent::Asked(request), Some(Client { held: Some(held), .. })) => {
                held.push(request)
            }
            (ClientEvent::Asked(request), Some(&mut Client { port, .. })) => {
                self.request_in(session, port, &request);
            }
            (ClientEvent::Closed, Some(_)) => {
                if let Some(Client { port, held: None, .. }) = self.clients.remove(&session) {
                    self.request_in(session, port, &Request::Cancel);
                }
            }
            (_, None) => {}
        }
    }

    fn port_with_agent(&self, vm: &str) -> Result<usize, String> {
        let Ok(index) = self.index(vm) else {
            let vms = self.members().filter(|it| it.is_vm).map(|it| it.name.as_str());
            return Err(format!(
                "there is no VM named `{vm}`, only {}",
                Vec::from_iter(vms).join(", ")
            ));
        };
        match self.ports[index].member.has_agent {
            true => Ok(index),
            false => Err(format!("{vm} has its own `kernel`, and so no agent; use ssh or --exec")),
        }
    }

    /// A VM can answer only those who have asked it.
    pub(super) fn answer_client(&mut self, port: usize, session: Session, reply: Reply) {
        let Some(client) = self.clients.get(&session).filter(|it| it.port == port) else { return };
        let is_last = matches!(reply, Reply::Exited(_));
        if client.answers.send(Ok(reply)).is_ok() && is_last {
            self.clients.remove(&session);
        }
    }

    /// Starts the commands whose VMs have come up, and fails those whose VMs have gone.
    pub(super) fn attend_clients(&mut self) {
        let mut clients = std::mem::take(&mut self.clients);
        clients.retain(|&session, client| {
            let port = &self.ports[client.port];
            let problem = match (port.phase, &client.held) {
                (Phase::Up, _) => {
                    let held = client.held.take().into_iter().flatten();
                    held.for_each(|request| self.request_in(session, client.port, &request));
                    return true;
                }
                (Phase::Broken(how), _) => how,
                (_, None) => "has gone down before the command ended",
                (Phase::Off, _) => "is powered off",
                (Phase::Starting | Phase::GoingDown, _) => return true,
            };
            _ = client.answers.send(Err(format!("{} {problem}", port.member.name)));
            false
        });
        self.clients = clients;
    }
}

fn converse(stream: &UnixStream, tell: impl Fn(ClientEvent)) {
    let (mut messages, (answers, to_write)) = (control::Messages::new(stream), channel::<Answer>());
    let Some(vm) = messages.next() else { return };
    tell(ClientEvent::Opened { vm, answers });
    thread::scope(|scope| {
        // In a thread, so that a client that does not read holds up nobody else.
        scope.spawn(move || {
            to_write.iter().try_for_each(|it| { stream }.write_all(&agent::encode(&it)))
        });
        while let Some(request) = messages.next() {
            tell(ClientEvent::Asked(request));
        }
        tell(ClientEvent::Closed);
    });
}
