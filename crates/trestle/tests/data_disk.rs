//! Importing, listing, exporting and removing, with no board.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use system_plan::{Board, System};
use tempfile::TempDir;
use trestle::storage::{Choice, DataDisk, Reimport, Room};

/// Awkward for every tool on the way.
const NAME: &str = "-a \"b\", <c> #'d'.img";

struct Project {
    folder: TempDir,
    disk: DataDisk,
    system: System,
}

impl Project {
    fn on(board: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("a?b ").tempdir().unwrap();
        let disk =
            DataDisk::of_board(&folder.path().join("disk"), &Board::emulated(board).unwrap());
        Self { system: System::parse("s", "[vm.g]\nmemory='64M'", None).unwrap(), folder, disk }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Each disk is a name and more keys.
    fn prepare(&mut self, disks: &[(&str, &str)], reimport: &Reimport) -> Result<u64> {
        let mut text = "[service.io]\nmemory='64M'\n[vm.g]\nmemory='64M'\n".to_owned();
        for (name, keys) in disks {
            text += &format!("[[vm.g.device]]\ntype='block'\nimage='''{name}'''\n{keys}\n");
        }
        self.system = System::parse("s.toml", &text, Some(self.folder.path()))?;
        self.disk.prepare(&self.system, reimport, Room::ForEverything)
    }

    fn stored(&self, name: &str) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("out");
        self.disk.export((&self.system, true), (name, Choice::WhatItsGuestSees), &target).unwrap();
        fs::read(target).unwrap()
    }

    fn names(&self) -> Vec<String> {
        self.disk.list(&self.system, true).unwrap().0.into_iter().map(|it| it.name).collect()
    }

    fn room_taken(&self) -> u64 {
        self.path("disk").metadata().unwrap().blocks() * 512
    }
}

#[test]
fn an_image_is_imported_once_and_replaced_only_on_request() -> Result<()> {
    for board in ["qemu-virt", "rpi4"] {
        let (mut project, disks) = (Project::on(board), [(NAME, "")]);
        let first = [vec![1; 4096], vec![0; 1 << 20]].concat();
        fs::write(project.path(NAME), &first)?;
        project.prepare(&disks, &Reimport::Nothing)?;
        fs::write(project.path(NAME), [2; 512])?;
        project.prepare(&disks, &Reimport::Nothing)?;
        assert!(project.stored(NAME) == first);
        fs::remove_file(project.path("disk.json"))?;
        project.prepare(&disks, &Reimport::Changed)?;
        assert!(project.stored(NAME) == first);
        project.prepare(&disks, &Reimport::These(vec![NAME.parse().unwrap()]))?;
        assert_eq!(project.stored(NAME), [2; 512]);
    }
    Ok(())
}

#[test]
fn a_reimport_leaves_the_other_disks_alone() -> Result<()> {
    let (mut project, disks) = (Project::on("qemu-virt"), [("p", ""), ("q", "")]);
    ["p", "q"].iter().try_for_each(|name| fs::write(project.path(name), [1; 512]))?;
    project.prepare(&disks, &Reimport::Nothing)?;
    ["p", "q"].iter().try_for_each(|name| fs::write(project.path(name), [2; 1024]))?;
    project.prepare(&disks, &Reimport::These(vec!["q".parse().unwrap()]))?;
    assert_eq!([project.stored("p"), project.stored("q")], [vec![1; 512], vec![2; 1024]]);
    project.prepare(&disks, &Reimport::Changed)?;
    assert_eq!(project.stored("p"), [2; 1024]);
    Ok(())
}

#[test]
fn a_source_has_changed_only_if_its_contents_have() -> Result<()> {
    let (mut project, disks) = (Project::on("qemu-virt"), [("p", "")]);
    let write = |project: &Project, byte, seconds| {
        fs::write(project.path("p"), [byte; 512])?;
        File::open(project.path("p"))?.set_modified(UNIX_EPOCH + Duration::from_secs(seconds))
    };
    write(&project, 1, 100)?;
    project.prepare(&disks, &Reimport::Nothing)?;
    let before = fs::read(project.path("disk"))?;
    write(&project, 1, 200)?;
    project.prepare(&disks, &Reimport::Changed)?;
    assert!(fs::read(project.path("disk"))? == before);
    write(&project, 2, 300)?;
    project.prepare(&disks, &Reimport::Nothing)?;
    project.prepare(&disks, &Reimport::Changed)?;
    fs::remove_file(project.path("p"))?;
    project.prepare(&disks, &Reimport::Nothing)?;
    assert_eq!(project.stored("p"), [2; 512]);
    Ok(())
}

#[test]
fn a_rename_that_came_too_late_can_still_be_made() -> Result<()> {
    let mut project = Project::on("qemu-virt");
    for (name, byte) in [("old", 1), ("new", 2)] {
        fs::write(project.path(name), [byte; 512])?;
        project.prepare(&[(name, "")], &Reimport::Nothing)?;
    }
    project.prepare(&[("new", "renamed_from='old'")], &Reimport::Nothing)?;
    assert!(
        ["old", "new"].iter().all(|it| project.disk.remove(&project.system, it, false).is_err())
    );
    project.disk.remove(&project.system, "new", true)?;
    assert_eq!(project.stored("new"), [1; 512]);
    Ok(())
}

#[test]
fn the_disk_grows_with_its_contents_kept_and_never_shrinks() -> Result<()> {
    let mut project = Project::on("qemu-virt");
    fs::write(project.path(NAME), [3; 512])?;
    let sizes = ["size='1M'", "size='100G'", "size='1M'"].map(|size| {
        project.prepare(&[(NAME, size)], &Reimport::Nothing).unwrap();
        project.path("disk").metadata().unwrap().len()
    });
    assert!(sizes[0] < 1 << 30 && sizes[1] > 100 << 30 && sizes[2] == sizes[1]);
    assert_eq!(project.stored(NAME), [3; 512]);
    Ok(())
}

#[test]
fn an_import_that_outgrows_the_file_system_keeps_the_other_volumes() -> Result<()> {
    let mut project = Project::on("rpi4");
    fs::write(project.path("small"), [4; 8192])?;
    project.prepare(&[("small", "")], &Reimport::Nothing)?;
    fs::write(project.path("large"), vec![5; 300 << 20])?;
    project.prepare(&[("small", ""), ("large", "")], &Reimport::Nothing)?;
    assert!(project.stored("small") == [4; 8192] && project.stored("large") == vec![5; 300 << 20]);

    assert!(
        project
            .disk
            .remove(&project.system, "large", false)
            .unwrap_err()
            .to_string()
            .contains("g.1")
    );
    project.prepare(&[("small", "")], &Reimport::Nothing)?;
    assert_eq!(project.names(), ["large", "small"]);
    project.disk.remove(&project.system, "large", false)?;
    assert!(project.names() == ["small"] && project.stored("small") == [4; 8192]);
    assert!(project.room_taken() < 20 << 20);
    Ok(())
}

#[test]
fn a_huge_disk_with_little_data_takes_little_room_in_and_out() -> Result<()> {
    const LAST: u64 = (1 << 40) - 512;
    let mut project = Project::on("qemu-virt");
    File::create(project.path("huge"))?.write_all_at(&[6; 512], LAST)?;
    project.prepare(&[("huge", "")], &Reimport::Nothing)?;
    let choice = ("huge", Choice::WhatItsGuestSees);
    project.disk.export((&project.system, true), choice, &project.path("out"))?;
    let (exported, mut last) = (File::open(project.path("out"))?, [0; 512]);
    exported.read_exact_at(&mut last, LAST)?;
    assert_eq!((last, exported.metadata()?.len()), ([6; 512], 1 << 40));
    assert!(project.room_taken() < 20 << 20 && exported.metadata()?.blocks() < 2048);
    Ok(())
}

#[test]
fn a_moved_source_keeps_the_boards_data_if_the_file_says_that_it_was_renamed() -> Result<()> {
    let mut project = Project::on("qemu-virt");
    fs::write(project.path("old"), [1; 512])?;
    project.prepare(&[("old", "")], &Reimport::Nothing)?;
    fs::write(project.path("new"), [2; 1024])?;
    project.prepare(&[("new", "renamed_from='old'")], &Reimport::Nothing)?;
    assert_eq!((project.names(), project.stored("new")), (vec!["new".into()], vec![1; 512]));
    Ok(())
}

#[test]
fn the_same_imports_give_the_same_disk() -> Result<()> {
    let [first, second] = [(); 2].map(|()| {
        let mut project = Project::on("qemu-virt");
        fs::write(project.path("a"), [7; 4096]).unwrap();
        project.prepare(&[("a", "")], &Reimport::Nothing).unwrap();
        std::thread::sleep(Duration::from_secs(1));
        fs::read(project.path("disk")).unwrap()
    });
    assert!(first == second);
    Ok(())
}
