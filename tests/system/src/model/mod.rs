//! Random changes, edits and power cuts on three guests, against a model of what the board holds.
//! A change that has returned must be there. One that a cut has stopped must be whole or absent.

mod change;
mod offline;
mod world;

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use serde_json::Value;
use trestle::run::Machine;

use self::change::{Change, Kind};
use self::world::{Device, Guest, World};
use crate::volatile_disk::VolatileDisk;
use crate::{Lab, Test, case, script};

const CHANGES_IN_A_RUN: u32 = 8;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        case!(Sel4, random_changes_agree_with_a_model, 1, 2),
        case!(Sel4, random_changes_agree_with_a_model, 1, 5).long(),
        case!(Sel4, each_change_is_whole_or_absent_after_a_cut_at_each_flush).long(),
    ];
    tests
        .extend((2..6).map(|seed| case!(Sel4, random_changes_agree_with_a_model, seed, 20).long()));
    tests
}

struct Trial<'a> {
    lab: &'a Lab,
    rng: Rng,
    world: World,
    /// What it would be if the change that a cut has stopped had taken effect.
    if_done: Option<World>,
    values_used: u32,
    history: Vec<String>,
}

type Board = (Machine, VolatileDisk);

fn random_changes_agree_with_a_model(lab: &Lab, seed: u64, runs: u32) -> Result<()> {
    let mut trial = Trial::new(lab, seed);
    let outcome = (0..runs).try_for_each(|_| trial.run()).and_then(|()| trial.finish());
    outcome.with_context(|| format!("after:\n{}", trial.history.join("\n")))
}

fn each_change_is_whole_or_absent_after_a_cut_at_each_flush(lab: &Lab) -> Result<()> {
    let mut trial = Trial::new(lab, 1);
    let mut board = trial.boot()?;
    for kind in Kind::ALL {
        let before = trial.world.appearance();
        for flushes in 1.. {
            let change = trial.choose(kind).context("the order of the kinds is wrong")?;
            board = match trial.make(board, change, Some(flushes))? {
                Some(board) => board,
                None => trial.boot()?,
            };
            if trial.world.appearance() != before {
                break;
            }
        }
    }
    board.0.shut_down()?;
    drop(board.1);
    offline::export_all(lab, &trial.world)
}

impl<'a> Trial<'a> {
    fn new(lab: &'a Lab, seed: u64) -> Self {
        let guests = ["a", "b", "c"].map(|guest| {
            let devices = [("data.img", Some(128)), ("data.qcow2", Some(64)), ("data", None)];
            let devices = devices.map(|(ending, blocks)| Device {
                name: format!("{guest}/{ending}"),
                blocks,
                renamed_from: None,
            });
            Guest { name: guest.into(), devices: devices.into() }
        });
        let world = World { guests: guests.into(), ..World::default() };
        let (rng, history) = (Rng::with_seed(seed), Vec::new());
        Self { lab, rng, world, if_done: None, values_used: 0, history }
    }

    fn new_value(&mut self) -> u32 {
        self.values_used += 1;
        self.values_used
    }

    fn choose(&mut self, kind: Kind) -> Option<Change> {
        let value = self.new_value();
        change::choose(kind, &self.world, value, &mut self.rng)
    }

    /// From a boot to a shutdown or a cut, and what the user does before the next boot.
    fn run(&mut self) -> Result<()> {
        let mut board = self.boot()?;
        for number in 1..=CHANGES_IN_A_RUN {
            let kind = Kind::ALL[self.rng.usize(..Kind::ALL.len())];
            let Some(change) = self.choose(kind) else { continue };
            let is_cut = number == CHANGES_IN_A_RUN && self.rng.bool();
            let cut = is_cut.then(|| self.rng.u32(1..5));
            match self.make(board, change, cut)? {
                Some(running) => board = running,
                // Only a boot tells whether that change took effect.
                None => return Ok(()),
            }
        }
        let (mut machine, disk) = board;
        self.check(&mut machine)?;
        if self.rng.bool() {
            self.history.push("cut".into());
            disk.cut(machine);
        } else {
            machine.shut_down()?;
        }
        drop(disk);
        self.work_offline()
    }

    fn work_offline(&mut self) -> Result<()> {
        if self.rng.bool() {
            self.history.push("export".into());
            offline::export_all(self.lab, &self.world)?;
        }
        if self.rng.bool() {
            let value = self.new_value();
            self.history.push(offline::import(self.lab, &mut self.world, value, &mut self.rng)?);
        }
        let value = self.new_value();
        self.history.push(offline::edit(self.lab, &mut self.world, value, &mut self.rng)?);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let (machine, disk) = self.boot()?;
        machine.shut_down()?;
        drop(disk);
        offline::export_all(self.lab, &self.world)
    }

    fn boot(&mut self) -> Result<Board> {
        let system = self.world.system_file();
        fs::write(self.lab.path("system.toml"), &system)?;
        self.history.push("boot".into());
        let (mut machine, disk) = self.lab.boot_volatile(&system, self.rng.u64(..))?;
        self.world.settle();
        self.check(&mut machine).map(|()| (machine, disk))
    }

    /// With `cut`, the power goes at that flush, or else as soon as the change has returned. The
    /// board is returned if it still runs.
    fn make(&mut self, board: Board, change: Change, cut: Option<u32>) -> Result<Option<Board>> {
        let ((mut machine, disk), Change { vm, command, stopped, after }) = (board, change);
        let last_line = command.lines().last().unwrap_or_default();
        self.history.push(format!("{vm}: {last_line}, with a cut at {cut:?}"));
        if let Some(guest) = &stopped {
            machine.run("io", &format!("trestlectl stop {guest}"))?;
        }
        cut.inspect(|&flushes| disk.cut_after_flushes(flushes.into()));
        match machine.run(&vm, &command) {
            Err(_) if disk.is_cut() => self.if_done = Some(after),
            outcome => self.world = outcome.map(|_| after)?,
        }
        if cut.is_some() {
            disk.cut(machine);
            return Ok(None);
        }
        if let Some(guest) = &stopped {
            machine.run("io", &format!("trestlectl start {guest}"))?;
        }
        Ok(Some((machine, disk)))
    }

    fn check(&mut self, machine: &mut Machine) -> Result<()> {
        let seen = self.look(machine)?;
        if let Some(done) = self.if_done.take().filter(|done| done.appearance() == seen) {
            self.world = done;
        }
        let expected = self.world.appearance();
        if seen != expected {
            let (lost, strange) = (&expected - &seen, &seen - &expected);
            bail!("the board lacks {lost:#?}\nand has {strange:#?}");
        }
        Ok(())
    }

    fn look(&self, machine: &mut Machine) -> Result<BTreeSet<String>> {
        let mut lines = BTreeSet::new();
        for Guest { name, .. } in &self.world.guests {
            let described = machine.run(name, &script!("describe-volumes"))?;
            lines.extend(described.lines().map(|line| format!("{name}: {line}")));
        }
        let listing: Vec<Value> =
            serde_json::from_str(&machine.run("io", "trestlectl --json disks")?)?;
        for volume in listing {
            let name = volume["name"].as_str().context("no name")?;
            lines.insert(world::listed(name, volume["attached"].as_str()));
        }
        Ok(lines)
    }
}
