//! What U-Boot and the caretaker are told in a system with `[update]`.

use slots::{
    CONFIRMED_MARK, HEADER_BYTES, Manifest, SCRIPT_NODE, SECTOR, Slot, TRIAL_MARK, Target, Updater,
};
use vm_config::pd::{BootWords, Width};
use vm_control::keeper::Reason;
use vm_control::post::status::{ON_TRIAL, SECOND_SLOT};

use crate::Layout;
use crate::board::Updating;

/// Below the boot image, U-Boot has room for a header or a mark.
const SCRATCH_BYTES: u64 = 1 << 20;

pub fn updater(layout: &Layout) -> Option<Updater> {
    let (update, board) = layout.updating()?;
    let config = super::card::firmware_config(layout);
    let target = Target {
        board: board.target.clone().unwrap_or_else(|| layout.board.sdk_board.clone()),
        firmware: config.lines().filter(|line| !line.starts_with('#')).map(Into::into).collect(),
    };
    let (device, public_key) = (board.medium.clone(), update.public_key.to_string());
    Some(Updater { device, target, version: update.version, public_key })
}

/// The commands in a slot's header. They end only if the image is not the one in `manifest`.
pub fn slot_script(layout: &Layout, board: &Updating, manifest: &Manifest) -> String {
    let Manifest { image_bytes, image_sha256, version, .. } = manifest;
    let (Updating { interface, .. }, address) = (board, layout.board.load_address);
    // An emulator's facts are there already.
    let facts = layout.board.card.as_ref().map(|_| super::card::copy_facts(layout));
    let start_watchdog = layout.board.power.iter().flat_map(|power| &power.start).map(|step| {
        let width = match step.width {
            Width::Byte => 'b',
            Width::Half => 'w',
            Width::Word => 'l',
        };
        format!("mw.{width} {:x} {:x}\n", step.address, step.value)
    });
    format!(
        "if {interface} read {address:x} ${{image}} {sectors:x} && hash -v sha256 {address:x} {image_bytes:x} {image_sha256}; then\n\
         {facts}{start_watchdog}echo Starting version {version}\ngo {address:x}\nfi\n",
        sectors = image_bytes.div_ceil(SECTOR),
        facts = facts.unwrap_or_default(),
        start_watchdog = String::from_iter(start_watchdog),
    )
}

/// U-Boot's only command. It tries the trial slot, the confirmed one, and then the other.
///
/// A new board's system has no signature, so that making a card needs no private key. U-Boot knows
/// that one by the hash of its header, and has its script.
pub fn boot_command(
    layout: &Layout,
    board: &Updating,
    first_hash: &str,
    first_script: &str,
) -> String {
    let (interface, scratch) = (&board.interface, layout.board.load_address - SCRATCH_BYTES);
    let words = layout.board.boot_words().expect("a board that takes updates has facts");
    let [status, farewell, last_farewell] =
        [BootWords::SLOT, BootWords::FAREWELL, BootWords::LAST_FAREWELL].map(|it| words + it);
    let hang = Reason::Hang.farewell();
    let [trial, confirmed] = [TRIAL_MARK, CONFIRMED_MARK].map(|place| place / SECTOR);
    let [a, b] = Slot::ALL.map(Slot::mark);
    // Each attempt is the status that it leaves for the keeper.
    let (a_on_trial, b_on_trial) = (ON_TRIAL, ON_TRIAL | SECOND_SLOT);
    let place = |slot: Slot| {
        let [header, image] = [slot.start(), slot.image_start()].map(|it| it / SECTOR);
        format!("setenv name {slot:?}; setenv header {header:x}; setenv image {image:x}")
    };
    let (in_a, in_b, header_sectors) =
        (place(Slot::A), place(Slot::B), HEADER_BYTES as u64 / SECTOR);
    format!(
        "cp.l {farewell:x} {last_farewell:x} 1
mw.l {farewell:x} {hang:x}
{interface} dev 0
setenv order 0 {SECOND_SLOT}
if {interface} read {scratch:x} {confirmed:x} 1 && itest.l *{scratch:x} == {b:x}; then setenv order {SECOND_SLOT} 0; fi
if {interface} read {scratch:x} {trial:x} 1; then
  if itest.l *{scratch:x} == {a:x}; then setenv trial {a_on_trial}; fi
  if itest.l *{scratch:x} == {b:x}; then setenv trial {b_on_trial}; fi
fi
if test -n \"${{trial}}\"; then
  mw.l {scratch:x} 0
  if {interface} write {scratch:x} {trial:x} 1; then setenv order ${{trial}} ${{order}}; fi
fi
for attempt in ${{order}}; do
  if itest ${{attempt}} == 0 || itest ${{attempt}} == {a_on_trial}; then {in_a}; else {in_b}; fi
  mw.l {status:x} ${{attempt}}
  {interface} read {scratch:x} ${{header}} {header_sectors:x}
  if hash sha256 {scratch:x} {HEADER_BYTES:x} digest && test ${{digest}} = {first_hash}; then
{first_script}  else
    source {scratch:x}:{SCRIPT_NODE}
  fi
  echo Slot ${{name}} has no system that passes its check
done
while true; do sleep 10; reset; done
"
    )
}
