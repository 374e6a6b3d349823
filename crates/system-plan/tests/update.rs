//! What `[update]` and the caretaker's keys refuse.

use rsa::RsaPrivateKey;
use rsa::pkcs8::{EncodePrivateKey, EncodePublicKey, LineEnding};
use rsa::rand_core::OsRng;
use system_plan::{Board, Hypervisor, Layout, System};

const SYSTEM: &str = "[update]\npublic_key = 'good'\nversion = 1
[service.io]\nmemory = '128M'\npassthrough = ['storage']\n[vm.app]\nmemory = '128M'\n";

#[test]
fn each_mistake_is_named_with_its_line() {
    let folder = tempfile::tempdir().unwrap();
    let [key, short] = [2048, 512].map(|bits| RsaPrivateKey::new(&mut OsRng, bits).unwrap());
    let public =
        |key: &RsaPrivateKey| key.to_public_key().to_public_key_pem(LineEnding::CRLF).unwrap();
    for (name, text) in [
        ("good", format!("\u{feff}{}\n", public(&key))),
        ("short", public(&short)),
        ("both", public(&key) + &key.to_pkcs8_pem(LineEnding::LF).unwrap()),
        ("ssh", "ssh-ed25519 AAAA".into()),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let plan = |text: &str, hypervisor| {
        let system = System::parse("s", text, Some(folder.path()))?;
        Layout::new(system, Board::emulated("qemu-virt").unwrap(), hypervisor).map(drop)
    };
    plan(SYSTEM, Hypervisor::Sel4).unwrap();
    assert!(plan(SYSTEM, Hypervisor::Kvm).unwrap_err().to_string().contains("[update] needs seL4"));
    let renamed = "device = [{ type = 'block', image = 'a', size = '1M', renamed_from = 'b' }]";
    let plain = &SYSTEM[SYSTEM.find("[service").unwrap()..];
    let in_io = |text: &str, line: &str| text.replace("io]\n", &format!("io]\n{line}\n"));
    for (text, refusal) in [
        (SYSTEM.replace("good", "short"), "s:2: its RSA key has 512 bits"),
        (SYSTEM.replace("good", "both"), "s:2: it has a private key too"),
        (SYSTEM.replace("good", "ssh"), "s:2: it has no RSA public key"),
        (SYSTEM.replace("storage", "net"), "s:1: updates need a service VM with \"storage\""),
        (SYSTEM.replace("= 1", "= 1\nconfirm_within = '5s'"), "s:4: `confirm_within` is from 20"),
        (format!("{SYSTEM}[boot]\nprompt = true"), "s:1: U-Boot's prompt would be a way past"),
        (in_io(SYSTEM, "controls_board = false"), "s:5: with [update], the service VM that has"),
        (in_io(SYSTEM, "standalone = true"), "s:4: the board's caretaker cannot be"),
        (in_io(SYSTEM, "ntp = ['ntp://a']"), "s:5: write a time server as a name"),
        (in_io(plain, "ntp = ['pool.ntp.org']"), "s:2: `ntp` sets every VM's clock"),
        (in_io(&plain.replace("storage", "net"), "controls_board = true"), "s:2: this service VM"),
        (format!("{SYSTEM}{renamed}"), "s:9: with [update], a roll-back would not find"),
    ] {
        let error = plan(&text, Hypervisor::Sel4).unwrap_err().to_string();
        assert!(error.starts_with(refusal), "{error}");
    }
}
