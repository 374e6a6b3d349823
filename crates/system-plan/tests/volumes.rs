//! Which devices have which data.

use system_plan::emit::report::Report;
use system_plan::{Board, Hypervisor, Layout, System};

/// A guest `a`, `b` and so on for each list of devices.
fn layout(guests: &[&str]) -> Result<Layout, String> {
    let mut text = "[service.io]\nmemory = '128M'\npassthrough = ['storage']\n".to_owned();
    for (name, devices) in ('a'..).zip(guests) {
        text += &format!("[vm.{name}]\nmemory = '64M'\ndevice = [{devices}]\n");
    }
    let system = System::parse("s.toml", &text, None).map_err(|error| error.to_string())?;
    Ok(Layout::new(system, Board::real("qemu-virt", None).unwrap(), Hypervisor::Sel4).unwrap())
}

fn folder(name: &str, keys: &str) -> String {
    format!("{{ type = 'fs', folder = '{name}'{keys} }}")
}

fn disk(name: &str, keys: &str) -> String {
    format!("{{ type = 'block', image = '{name}', size = '1M'{keys} }}")
}

#[track_caller]
fn assert_refused(guests: &[&str], cause: &str) {
    let error = layout(guests).map(drop).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn paths_that_end_alike_are_different_volumes() {
    let layout = layout(&[&folder("alice/data", ""), &folder("bob/data", "")]).unwrap();
    let volumes = layout.system.volumes().into_iter().map(|volume| volume.declared);
    let described: Vec<String> =
        volumes.map(|it| format!("{} {} {:?}", it.name, it.link, it.users)).collect();
    assert_eq!(described, [r#"alice/data alice%data ["a.0"]"#, r#"bob/data bob%data ["b.0"]"#]);
}

#[test]
fn a_folder_has_a_second_writer_only_if_both_accept_that_locks_do_not_cross() {
    let (plain, accepts) =
        (folder("f", ""), folder("./f/", ", allow_writers_without_locks = true"));
    assert_refused(&[&plain, &plain], "a.0 writes to f too, and a lock");
    assert_refused(&[&plain, &accepts], "a.0 writes to f too, and a lock");
    layout(&[&accepts, &accepts]).unwrap();
    layout(&[&plain, &folder("f", ", read_only = true")]).unwrap();
}

#[test]
fn a_name_is_of_one_kind_and_a_tag_of_one_folder() {
    assert_refused(&[&folder("x", ""), &disk("x", "")], "a.0 has x as a folder");
    let two = |keys| format!("{}, {}", folder("alice/data", ""), folder("bob/data", keys));
    assert_refused(&[&two("")], "a.0 has the tag `data` too");
    layout(&[&two(", tag = 'bob'")]).unwrap();
}

#[test]
fn a_rename_takes_no_data_that_another_device_has() {
    let renamed = |name| disk(name, ", renamed_from = 'old'");
    assert_refused(&[&disk("old", ""), &renamed("new")], "a.0 still uses old");
    assert_refused(&[&renamed("old")], "a.0 still uses old");
    assert_refused(&[&renamed("one"), &renamed("two")], "b.0 renames old to two");
    layout(&[&renamed("new"), &disk("other", "")]).unwrap();
}

#[test]
fn a_custom_daemon_is_not_given_raw_data_under_a_qcow2_name() {
    let custom = "{ type = 'custom', virtio_id = 2, queues = [8], image = 'd.qcow2', size = '1M', \
                  command = ['d', '{socket}', '{image}'] }";
    assert_refused(&[custom], "renamed_from = \"d.qcow2\"");
}

#[test]
fn check_shows_who_shares_what() {
    let first = format!("{}, {}", disk("a.img", ""), folder("f", ", size = '8M'"));
    let layout = layout(&[&first, &folder("f", ", read_only = true")]).unwrap();
    let report = Report { layout: &layout }.to_string();
    let expected = "Disks and folders\n  a.img: disk, 1 MiB, serial number a.img\n    a.0 writes it\n  \
                    f: folder, 8 MiB\n    shared: a.1 writes it, b.0 reads it\n";
    assert!(report.contains(expected), "{report}");
    assert_eq!(report.matches("can change or fill the folder f").count(), 1);
    assert!(report.contains("a can change or fill the folder f"));
}
