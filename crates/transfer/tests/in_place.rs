//! What is hard to arrange from outside: changes at a chosen moment of a conversion.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use cipher::{Kdf, KdfCost, Key, Passphrase, Suite};
use cryptfs_transfer::{Cause, Error, InPlace, Keys, OnProgress, Progress, Source, Stage, Summary};
use vault::{Conversion, Slot, TreeOptions, Vault};

struct Fixture {
    dir: tempfile::TempDir,
    key: Key,
}

impl Fixture {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let fixture = Self { dir: tempfile::tempdir().unwrap(), key: Key::random(Suite::Aes256Gcm).unwrap() };
        files.iter().for_each(|(name, contents)| fs::write(fixture.path(name), contents).unwrap());
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn vault(&self) -> Vault {
        Vault::any_directory(self.dir.path()).unwrap()
    }

    fn run(&self, conversion: Conversion, new: Option<&Key>, progress: OnProgress) -> Result<Summary, Error> {
        let (passphrase, kdf) = (Passphrase::new(b"a passphrase").unwrap(), Kdf::pbkdf2(KdfCost::Minimal));
        let keys = Keys {
            old: (conversion != Conversion::Encrypt).then(|| self.key.try_clone().unwrap()),
            new: new.map(|key| key.try_clone().unwrap()),
            slots: new.iter().map(|key| Slot::for_passphrase(key, "", &passphrase, kdf).unwrap()).collect(),
        };
        InPlace::open(&self.vault(), conversion)?.run(keys, progress)
    }

    fn encrypt(&self, progress: OnProgress) -> Result<Summary, Error> {
        self.run(Conversion::Encrypt, Some(&self.key), progress)
    }

    fn decrypt(&self) -> Result<Summary, Error> {
        self.run(Conversion::Decrypt, None, &|_| {})
    }

    fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (tree, mut bytes) = (self.vault().tree(self.key.try_clone().unwrap(), TreeOptions::default())?, Vec::new());
        Source::open(&tree, Path::new(name))?.write_to(&mut bytes)?.unwrap();
        Ok(bytes)
    }

    fn tree_dir(&self) -> PathBuf {
        self.path("cryptfs.data").join(self.key.id().to_string())
    }

    fn only_stored_file(&self) -> fs::File {
        let path = fs::read_dir(self.tree_dir()).unwrap().next().unwrap().unwrap().path();
        fs::File::options().write(true).open(path).unwrap()
    }
}

/// Calls `act` once, when the first bytes have been copied.
fn once_copying(act: impl Fn() + Sync) -> impl Fn(Progress) + Sync {
    let armed = AtomicBool::new(false);
    move |progress| match progress {
        Progress::Begun { stage, .. } => armed.store(stage == Stage::Copying, Ordering::SeqCst),
        Progress::Advanced { .. } if armed.swap(false, Ordering::SeqCst) => act(),
        _ => {}
    }
}

fn causes(result: Result<Summary, Error>) -> Vec<Cause> {
    result.unwrap_err().problems().iter().map(|problem| problem.cause.clone()).collect()
}

#[test]
fn a_file_that_changes_stays_and_moves_next_time() {
    let fixture = Fixture::with(&[("log", b"first")]);
    let change = once_copying(|| fs::write(fixture.path("log"), b"other").unwrap());
    assert_eq!(causes(fixture.encrypt(&change)), [Cause::Changed]);
    assert_eq!(fs::read(fixture.path("log")).unwrap(), b"other");
    assert!(matches!(fixture.vault().ensure_finished(), Err(vault::Error::Unfinished(Conversion::Encrypt))));
    fixture.encrypt(&|_| {}).unwrap();
    assert_eq!(fixture.read("log").unwrap(), b"other");
}

#[test]
fn a_file_that_is_opened_for_writing_meanwhile_stays() {
    let (fixture, held) = (Fixture::with(&[("log", b"first")]), std::sync::OnceLock::new());
    let open = once_copying(|| _ = held.set(fs::File::options().append(true).open(fixture.path("log")).unwrap()));
    assert_eq!(causes(fixture.encrypt(&open)), [Cause::OpenForWriting(std::process::id())]);
    assert!(fixture.path("log").exists() && fs::read_dir(fixture.tree_dir()).unwrap().next().is_none());
}

#[test]
fn a_new_file_under_a_moved_name_replaces_nothing() {
    let fixture = Fixture::with(&[("notes", b"years of work")]);
    let save = once_copying(|| fs::write(fixture.path("late"), b"late").unwrap());
    assert_eq!(causes(fixture.encrypt(&save)), [Cause::Changed]);
    fs::write(fixture.path("notes"), b"").unwrap();
    assert_eq!(causes(fixture.encrypt(&|_| {})), [Cause::Exists]);
    fs::rename(fixture.path("notes"), fixture.path("new notes")).unwrap();
    fixture.encrypt(&|_| {}).unwrap();
    assert_eq!(fixture.read("notes").unwrap(), b"years of work");
    assert_eq!(fixture.read("late").unwrap(), b"late");
}

#[test]
fn a_copy_that_reads_back_wrong_keeps_its_original() {
    let fixture = Fixture::with(&[("file", &[7; 20_000])]);
    let spoil = once_copying(|| {
        let copy = fs::read_dir(fixture.path("cryptfs.data/incoming")).unwrap().next().unwrap().unwrap();
        fs::File::options().write(true).open(copy.path()).unwrap().write_all_at(&[0; 16], 100).unwrap();
    });
    assert_eq!(causes(fixture.encrypt(&spoil)), [Cause::BadCopy]);
    assert_eq!(fs::read(fixture.path("file")).unwrap(), [7; 20_000]);
}

#[test]
fn damage_and_unknown_names_stop_decrypt_before_it_begins() {
    let fixture = Fixture::with(&[("file", &[7; 20_000])]);
    fixture.encrypt(&|_| {}).unwrap();
    fixture.only_stored_file().write_all_at(&[0; 16], 5000).unwrap();
    fs::write(fixture.tree_dir().join("stranger"), b"x").unwrap();
    assert!(matches!(causes(fixture.decrypt())[..], [Cause::Foreign, Cause::Damaged(_)]));
    fixture.vault().ensure_finished().unwrap();
    assert_eq!(fs::read_dir(fixture.tree_dir()).unwrap().count(), 2);
}

#[test]
fn rekey_does_not_go_on_to_a_planted_key() {
    let fixture = Fixture::with(&[("file", b"secret")]);
    fixture.encrypt(&|_| {}).unwrap();
    let [chosen, planted] = [(); 2].map(|()| Key::random(Suite::Aes256Gcm).unwrap());
    let crash = once_copying(|| panic!("as if killed"));
    assert!(catch_unwind(AssertUnwindSafe(|| fixture.run(Conversion::Rekey, Some(&chosen), &crash))).is_err());
    let journal = fixture.path("cryptfs.meta/rekey.journal");
    let forged = fs::read_to_string(&journal).unwrap().replace(&chosen.id().to_string(), &planted.id().to_string());
    fs::write(&journal, forged).unwrap();
    fs::create_dir(fixture.path("cryptfs.data").join(planted.id().to_string())).unwrap();
    assert!(matches!(fixture.run(Conversion::Rekey, Some(&planted), &|_| {}), Err(Error::BadJournal)));
    assert_eq!(fixture.read("file").unwrap(), b"secret");
}

#[test]
fn what_a_dead_mount_left_is_mended_and_named() {
    let fixture = Fixture::with(&[("file", &[7; 20_000])]);
    fixture.encrypt(&|_| {}).unwrap();
    let stored = fixture.only_stored_file();
    stored.set_len(stored.metadata().unwrap().len() + 5000).unwrap();
    drop(stored);
    assert!(fixture.read("file").unwrap_err().is_damage());

    let (vault, other) = (fixture.vault(), tempfile::NamedTempFile::new().unwrap());
    fs::write(other.path(), b"makes a marker").unwrap();
    let options = TreeOptions { writable: true, outside_changes: false };
    let never_closed = vault.tree(fixture.key.try_clone().unwrap(), options).unwrap();
    cryptfs_transfer::import(other.path(), &vault, &never_closed, Path::new("other"), &|_| {}).unwrap();
    assert_eq!(fixture.read("file").unwrap(), [7; 20_000]);
    let notes = std::sync::Mutex::new(Vec::new());
    let listen = |progress: Progress| {
        if let Progress::Noted(note) = progress {
            notes.lock().unwrap().push(note.cause.clone())
        }
    };
    fixture.run(Conversion::Decrypt, None, &listen).unwrap();
    assert_eq!(*notes.lock().unwrap(), [Cause::Mended]);
    assert_eq!(fs::read(fixture.path("file")).unwrap(), [7; 20_000]);
}

#[test]
fn a_huge_hole_stays_a_hole() {
    let fixture = Fixture::with(&[("disk", b"start")]);
    fs::File::options().write(true).open(fixture.path("disk")).unwrap().set_len(1 << 40).unwrap();
    fixture.encrypt(&|_| {}).unwrap();
    fixture.decrypt().unwrap();
    let after = fs::metadata(fixture.path("disk")).unwrap();
    assert!(after.len() == 1 << 40 && after.blocks() < 100, "{after:?}");
}
