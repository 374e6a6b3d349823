//! One line of the service VM's chip. It is claimed only while the guest uses it.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use gpiocdev_uapi::v2::{self, LineConfig, LineFlags, LineRequest, LineValues, Offsets};
use vmm_sys_util::epoll::EventSet;

use crate::events::Events;

/// How many edges the kernel keeps, so that one read takes them all.
const KEPT_EDGES: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Rising,
    Falling,
    BothEdges,
    High,
    Low,
}

pub struct Line {
    chip: Arc<File>,
    offset: u32,
    claim: Option<File>,
    /// What the line drives when it is an output. The driver sets this first, to avoid a glitch.
    output_level: bool,
    trigger: Option<Trigger>,
    has_seen_edge: bool,
}

impl Line {
    pub fn new(chip: Arc<File>, offset: u32) -> Self {
        Self { chip, offset, claim: None, output_level: false, trigger: None, has_seen_edge: false }
    }

    pub fn name(&self) -> io::Result<String> {
        Ok(String::from(&self.info()?.name))
    }

    pub fn is_output(&self) -> io::Result<bool> {
        Ok(self.info()?.flags.contains(LineFlags::OUTPUT))
    }

    pub fn release(&mut self) {
        *self = Self::new(self.chip.clone(), self.offset);
    }

    pub fn make_input(&mut self) -> io::Result<()> {
        self.configure(LineFlags::INPUT | edges_for(self.trigger))
    }

    pub fn make_output(&mut self) -> io::Result<()> {
        self.configure(LineFlags::OUTPUT)?;
        self.trigger = None;
        Ok(())
    }

    /// Leaves the direction as it is.
    pub fn level(&mut self) -> io::Result<bool> {
        if self.claim.is_none() {
            self.configure(LineFlags::empty())?;
        }
        let claim = self.claim.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let mut values = LineValues::from_slice(&[false]);
        v2::get_line_values(claim, &mut values).map_err(io::Error::other)?;
        Ok(values.get(0) == Some(true))
    }

    pub fn set_level(&mut self, level: bool) -> io::Result<()> {
        self.output_level = level;
        match (self.is_output()?, &self.claim) {
            (false, _) => Ok(()),
            (true, None) => self.make_output(),
            (true, Some(claim)) => v2::set_line_values(claim, &LineValues::from_slice(&[level]))
                .map_err(io::Error::other),
        }
    }

    /// Edges are announced in `events`, with the line's offset as the token.
    pub fn set_trigger(&mut self, trigger: Option<Trigger>, events: &Events) -> io::Result<()> {
        if trigger == self.trigger {
            return Ok(());
        }
        // Those were for the former trigger.
        self.read_edges();
        self.has_seen_edge = false;
        self.configure(LineFlags::INPUT | edges_for(trigger))?;
        self.trigger = trigger;
        self.claim.iter().try_for_each(|it| events.watch(it, EventSet::IN, self.offset.into()))
    }

    /// Edges are remembered, as one, while the guest has the interrupt masked.
    pub fn read_edges(&mut self) {
        let mut edges = [0; KEPT_EDGES as usize * size_of::<v2::LineEdgeEvent>()];
        self.has_seen_edge |= self.claim.as_mut().is_some_and(|it| it.read(&mut edges).is_ok());
    }

    pub fn take_interrupt(&mut self) -> bool {
        let has_seen_edge = std::mem::take(&mut self.has_seen_edge);
        match self.trigger {
            None => false,
            Some(Trigger::High) => matches!(self.level(), Ok(true)),
            Some(Trigger::Low) => matches!(self.level(), Ok(false)),
            Some(_) => has_seen_edge,
        }
    }

    fn info(&self) -> io::Result<v2::LineInfo> {
        v2::get_line_info(&self.chip, self.offset).map_err(io::Error::other)
    }

    fn configure(&mut self, flags: LineFlags) -> io::Result<()> {
        let mut config = LineConfig { flags, ..Default::default() };
        if flags.contains(LineFlags::OUTPUT) {
            config.add_values(&LineValues::from_slice(&[self.output_level]));
        }
        if let Some(claim) = &self.claim {
            return v2::set_line_config(claim, config).map_err(io::Error::other);
        }
        let request = LineRequest {
            offsets: Offsets::from_slice(&[self.offset]),
            num_lines: 1,
            consumer: "trestle".into(),
            event_buffer_size: KEPT_EDGES,
            config,
            ..Default::default()
        };
        let claim = v2::get_line(&self.chip, request).map_err(io::Error::other)?;
        rustix::io::ioctl_fionbio(&claim, true)?;
        self.claim = Some(claim);
        Ok(())
    }
}

fn edges_for(trigger: Option<Trigger>) -> LineFlags {
    match trigger {
        None => LineFlags::empty(),
        Some(Trigger::Rising | Trigger::High) => LineFlags::EDGE_RISING,
        Some(Trigger::Falling | Trigger::Low) => LineFlags::EDGE_FALLING,
        Some(Trigger::BothEdges) => LineFlags::EDGE_RISING | LineFlags::EDGE_FALLING,
    }
}
