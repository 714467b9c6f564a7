//! File semantics as an unprivileged user, in every suite and every way of caching.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FlockOperation, RenameFlags, SeekFrom, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;

use crate::harness::{Mapping, Scene, errno, noise, rootless};

pub struct Volume<'a> {
    pub scene: &'a Scene,
    pub root: PathBuf,
    options: &'static str,
    is_sealed: bool,
}

impl Volume<'_> {
    pub fn remount(&self) {
        self.scene.unmount().mount(self.options);
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.scene.ok(format!("cd {}\n{script}", self.root.display()))
    }

    pub fn create(&self, name: &str) -> File {
        File::options().read(true).write(true).create_new(true).open(self.path(name)).unwrap()
    }
}

/// Options for `init`, if there is one, and for mounting.
const CONFIGURATIONS: [(Option<&str>, &str); 6] = [
    (Some(""), ""),
    (Some(""), "--scope user"),
    (Some("--suite xchacha20-poly1305"), "m"),
    (Some(""), "--write-back"),
    (Some("--suite aes-cbc"), ""),
    (None, "--suite cryptfs-1998 --iv 0123456789abcdef"),
];

pub fn in_every_configuration(test: impl Fn(&Volume) + Sync) {
    for (init, options) in CONFIGURATIONS {
        println!("init {init:?}, mount {options:?}");
        rootless(|scene| {
            scene.ok("mkdir v m");
            init.inspect(|init| _ = scene.init(init));
            let root = scene.mount(options).path(if options == "m" { "m" } else { "v" });
            test(&Volume { scene, root, options, is_sealed: init.is_some_and(|init| !init.contains("cbc")) });
        });
    }
}

#[test]
fn names_of_any_bytes_and_length() {
    in_every_configuration(|volume| {
        let limit = rustix::fs::statvfs(&volume.root).unwrap().f_namemax as usize;
        assert_eq!(limit, if volume.options.contains("1998") { 188 } else { 255 });
        let name = |len: usize| -> Vec<u8> {
            (0..len).map(|at| [0xff, b'\n', b' ', 1, b'a', 0xc3, b'-'][(at + len) % 7]).collect()
        };
        let mut names: Vec<_> = [1, 8, 9, 135, 136, 137, 187, limit].map(name).into();
        fs::create_dir(volume.path("before")).unwrap();
        for name in &names {
            fs::write(volume.path("before").join(OsStr::from_bytes(name)), name).unwrap();
        }
        assert_eq!(errno(File::create(volume.path(OsStr::from_bytes(&name(limit + 1))))), Errno::NAMETOOLONG);
        // A renamed directory keeps the tag that its entries carry.
        let dir = volume.path(OsStr::from_bytes(&name(limit)));
        fs::rename(volume.path("before"), &dir).unwrap();
        volume.remount();
        assert!(names.iter().all(|name| fs::read(dir.join(OsStr::from_bytes(name))).unwrap() == *name));
        let mut listed: Vec<_> =
            fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().file_name().as_bytes().to_vec()).collect();
        listed.sort();
        names.sort();
        assert_eq!(listed, names);
        fs::remove_dir_all(&dir).unwrap();
        volume.scene.unmount();
        assert_eq!(volume.scene.ok("find v -type f ! -name '*.slot' ! -name README.txt"), "");
    });
}

#[test]
fn links_special_files_and_inode_numbers() {
    in_every_configuration(|volume| {
        volume.ok("mkdir d; echo one > a; ln a d/b; echo two >> d/b; mkfifo pipe; cp /bin/echo run");
        assert_eq!(
            volume.ok("cat a; stat -c %h a; echo through > pipe & cat pipe; ./run it runs"),
            "one\ntwo\n2\nthrough\nit runs"
        );
        let listener = UnixListener::bind(volume.path("socket")).unwrap();
        UnixStream::connect(volume.path("socket")).unwrap();
        drop(listener);
        let targets = [
            "../x".into(),
            "t".repeat(743),
            "t".repeat(744),
            "t".repeat(if volume.options.contains("1998") { 3000 } else { 4095 }),
        ];
        targets.iter().for_each(|target| symlink(target, volume.path(format!("link{}", target.len()))).unwrap());
        let numbers = volume.ok("stat -c '%n %i' * d/*");
        volume.remount();
        assert_eq!(volume.ok("stat -c '%n %i' * d/*"), numbers);
        assert_eq!(volume.ok("stat -c %i a d/b | uniq | wc -l; rm a; cat d/b; stat -c %h d/b"), "1\none\ntwo\n1");
        assert!(fs::metadata(volume.path("socket")).unwrap().file_type().is_socket());
        for target in targets {
            let link = volume.path(format!("link{}", target.len()));
            assert_eq!(
                (fs::read_link(&link).unwrap(), link.symlink_metadata().unwrap().len()),
                (target.clone().into(), target.len() as u64)
            );
            fs::remove_file(link).unwrap();
        }
        if !volume.options.contains("1998") {
            // A long target's side file stays until then, in case the symlink has been copied.
            volume.scene.unmount().ok("cryptfs check --repair --passfile pw v");
        }
        assert_eq!(volume.scene.unmount().ok("find v -path '*.targets/*'"), "");
    });
}

#[test]
fn rename_with_its_flags() {
    in_every_configuration(|volume| {
        volume.ok("mkdir -p d/full/x empty; echo a > a; echo b > b");
        let rename = |from, to, flags| rustix::fs::renameat_with(CWD, volume.path(from), CWD, volume.path(to), flags);
        assert_eq!(rename("a", "b", RenameFlags::NOREPLACE), Err(Errno::EXIST));
        assert_eq!(rename("empty", "d/full", RenameFlags::empty()), Err(Errno::NOTEMPTY));
        rename("a", "d/full", RenameFlags::EXCHANGE).unwrap();
        rename("a", "empty", RenameFlags::empty()).unwrap();
        let mut replaced = File::open(volume.path("b")).unwrap();
        rename("d/full", "b", RenameFlags::empty()).unwrap();
        assert_eq!(std::io::read_to_string(&mut replaced).unwrap(), "b\n");
        drop(replaced);
        volume.remount();
        assert_eq!(volume.ok("find . | sort | xargs; cat b"), ". ./b ./d ./empty ./empty/x\na");
    });
}

#[test]
fn a_name_that_is_replaced_again_and_again_always_opens() {
    in_every_configuration(|volume| {
        volume.ok("mkdir d; echo version > d/file");
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..300 {
                    fs::write(volume.path("d/new"), "version\n").unwrap();
                    fs::rename(volume.path("d/new"), volume.path("d/file")).unwrap();
                }
            });
            while !writer.is_finished() {
                assert_eq!(fs::read(volume.path("d/file")).unwrap(), b"version\n");
            }
        });
    });
}

#[test]
fn deleted_and_unnamed_files_live_while_open() {
    in_every_configuration(|volume| {
        let deleted = volume.create("deleted");
        fs::remove_file(volume.path("deleted")).unwrap();
        deleted.write_all_at(b"still here", 5000).unwrap();
        deleted.set_permissions(Permissions::from_mode(0o600)).unwrap();
        let seen = deleted.metadata().unwrap();
        assert_eq!((seen.nlink(), seen.len(), seen.mode() & 0o777), (0, 5010, 0o600));
        let unnamed = File::options().write(true).custom_flags(libc::O_TMPFILE).open(&volume.root).unwrap();
        unnamed.write_all_at(b"named later", 0).unwrap();
        assert_eq!(volume.ok("ls -A"), "");
        rustix::fs::linkat(&unnamed, "", CWD, volume.path("named"), AtFlags::EMPTY_PATH)
            .or_else(|_| {
                let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&unnamed));
                rustix::fs::linkat(CWD, path, CWD, volume.path("named"), AtFlags::SYMLINK_FOLLOW)
            })
            .unwrap();
        drop((deleted, unnamed));
        volume.remount();
        assert_eq!(volume.ok("cat named; mkdir gone; cd gone; rmdir ../gone; stat -c ' %h' .; ls"), "named later 0");
    });
}

#[test]
fn modes_bind_the_user_but_not_the_daemon() {
    in_every_configuration(|volume| {
        volume.ok("echo start > w; chmod 200 w; echo more >> w; truncate -s 8 w; mkdir -p d/sub; echo x > d/sub/f; cp /bin/echo x; chmod 100 x");
        let made_read_only = File::options().write(true).create_new(true).mode(0o400).open(volume.path("r")).unwrap();
        made_read_only.write_all_at(b"written", 0).unwrap();
        drop(made_read_only);
        assert_eq!(errno(File::open(volume.path("w"))), Errno::ACCESS);
        assert_eq!(errno(File::options().write(true).open(volume.path("r"))), Errno::ACCESS);
        assert_eq!(
            volume.ok("test ! -w r -a ! -r w -a ! -x r; ./x runs; cat d/sub/f; chmod 600 d; ls d"),
            "runs\nx\nsub"
        );
        assert_eq!(errno(fs::metadata(volume.path("d/sub/f"))), Errno::ACCESS);
        volume.ok("chmod 700 d; stat d/sub/f; setfacl -m u::rw,u:4242:r d");
        assert_eq!(errno(fs::metadata(volume.path("d/sub/f"))), Errno::ACCESS);
        volume.ok("setfacl -b d; chmod 300 d; mv d e");
        volume.remount();
        assert_eq!(errno(fs::read_dir(volume.path("e"))), Errno::ACCESS);
        let seen = volume.ok("cat e/sub/f; touch e/$(printf %0150d 1); stat -c %a w r e; chmod 600 w; cat w r");
        assert_eq!(seen, "x\n200\n400\n300\nstart\nmowritten");
        assert_eq!(volume.ok("(umask 027; touch u; mkdir ud); (umask 0; touch v); stat -c %a u ud v"), "640\n750\n666");
    });
}

#[test]
fn a_large_attribute_and_a_long_list_of_them() {
    in_every_configuration(|volume| {
        volume.ok("touch large many; setfattr -n user.large -v $(printf x%02000d 7) large");
        volume.ok("for n in $(seq 30); do setfattr -n user.$n -v $n many; done");
        volume.remount();
        assert_eq!(volume.ok("getfattr --only-values -n user.large large"), format!("x{:02000}", 7));
        assert_eq!(volume.ok("getfattr -d many | grep -c ^user"), "30");
    });
}

#[test]
fn times_attributes_acls_and_locks() {
    in_every_configuration(|volume| {
        let (path, long_name) = (volume.path("f"), format!("user.{}", "n".repeat(250)));
        let file = volume.create("f");
        file.write_all_at(b"data", 0).unwrap();
        rustix::fs::setxattr(&path, "user.colour", b"vermilion", XattrFlags::CREATE).unwrap();
        rustix::fs::setxattr(&path, &long_name, b"", XattrFlags::empty()).unwrap();
        assert_eq!(rustix::fs::setxattr(&path, "user.colour", b"x", XattrFlags::CREATE), Err(Errno::EXIST));
        assert_eq!(rustix::fs::getxattr(&path, "user.colour", &mut [0; 3][..]), Err(Errno::RANGE));
        rustix::fs::flock(&file, FlockOperation::LockExclusive).unwrap();
        volume.ok("! flock -n f true");
        drop(file);
        let (before_1970, recent) =
            (Timespec { tv_sec: -5, tv_nsec: 7 }, Timespec { tv_sec: 1_700_000_000, tv_nsec: 123_456_789 });
        rustix::fs::utimensat(
            CWD,
            &path,
            &Timestamps { last_access: before_1970, last_modification: recent },
            AtFlags::empty(),
        )
        .unwrap();
        volume.ok("mkdir d; setfacl -d -m u:4242:rwx d; (umask 077; touch d/inherits)");
        volume.remount();
        assert_eq!(volume.ok("cat f; stat -c ' %.9Y' f"), "data 1700000000.123456789");
        assert_eq!(fs::metadata(&path).map(|seen| (seen.atime(), seen.atime_nsec())).unwrap(), (-5, 7));
        assert_eq!(volume.ok("getfattr -d f | tail -n +2"), format!("user.colour=\"vermilion\"\n{long_name}=\"\""));
        assert_eq!(
            volume.ok("getfacl -n d/inherits | grep -o user:4242:rwx; stat -c %a d/inherits"),
            "user:4242:rwx\n664"
        );
        assert_eq!(volume.ok("setfattr -x user.colour f; getfattr -d f | grep -c ^user"), "1");
        assert_eq!(volume.scene.unmount().ok("getfattr -R -d -m - -e text v | grep -c -e colour -e nnnn || true"), "0");
    });
}

#[test]
fn holes_and_reserved_room() {
    in_every_configuration(|volume| {
        let (file, far) = (volume.create("f"), if volume.is_sealed { 1 << 40 } else { 1 << 20 });
        file.write_all_at(&noise(1, 100_000), 0).unwrap();
        file.write_all_at(b"end", far).unwrap();
        rustix::fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 10_000, 50_000).unwrap();
        rustix::fs::fallocate(volume.create("reserved"), FallocateFlags::empty(), 0, 1 << 20).unwrap();
        drop(file);
        volume.remount();
        let (file, mut expected, mut seen) =
            (File::open(volume.path("f")).unwrap(), noise(1, 100_000), vec![1; 120_000]);
        expected[10_000..60_000].fill(0);
        expected.resize(120_000, 0);
        file.read_exact_at(&mut seen, 0).unwrap();
        assert!(seen == expected);
        assert_eq!(volume.ok("tail -c 3 f"), "end");
        let reserved = fs::metadata(volume.path("reserved")).unwrap();
        assert!(reserved.len() == 1 << 20 && reserved.blocks() >= 2048);
        let seek = |from| rustix::fs::seek(&file, from);
        assert_eq!(seek(SeekFrom::Data(far + 3)), Err(Errno::NXIO));
        assert!(!volume.is_sealed || file.metadata().unwrap().blocks() < 400);
        if volume.is_sealed && volume.options != "--write-back" {
            assert!((10_000..15_000).contains(&seek(SeekFrom::Hole(0)).unwrap()));
            assert!((far - 4096..=far).contains(&seek(SeekFrom::Data(1 << 30)).unwrap()));
        }
    });
}

#[test]
fn shared_mappings_agree_with_reads_and_writes() {
    in_every_configuration(|volume| {
        let file = volume.create("f");
        file.set_len(20_000).unwrap();
        let mapping = Mapping::new(&file, 20_000);
        mapping.write(4040, b"across a page of either kind, mapped.......................end");
        assert_eq!(
            volume.ok("tail -c +4041 f | head -c 6; printf written | dd of=f bs=1 seek=9000 conv=notrunc status=none"),
            "across"
        );
        assert_eq!(mapping.read(9000, 7).unwrap(), b"written");
        drop((mapping, file));
        volume.remount();
        assert_eq!(volume.ok("tr -d '\\0.' < f"), "across a page of either kind, mappedendwritten");
    });
}

#[test]
fn a_reader_that_follows_appenders_sees_only_whole_written_bytes() {
    const RECORD: usize = 777;
    const RECORDS: usize = 300;
    in_every_configuration(|volume| {
        // Whichever opens first decides whether the file goes through the kernel's cache.
        for reader_first in [true, false] {
            let path = volume.path(format!("log{reader_first}"));
            drop(File::create(&path).unwrap());
            let early = reader_first.then(|| File::open(&path).unwrap());
            let appenders: Vec<_> =
                (1..=3u8).map(|byte| (byte, File::options().append(true).open(&path).unwrap())).collect();
            let (mut reader, mut seen) = (early.unwrap_or_else(|| File::open(&path).unwrap()), Vec::new());
            std::thread::scope(|scope| {
                for (byte, mut file) in appenders {
                    scope.spawn(move || (0..RECORDS).for_each(|_| file.write_all(&[byte; RECORD]).unwrap()));
                }
                while seen.len() < 3 * RECORDS * RECORD {
                    reader.read_to_end(&mut seen).unwrap();
                }
            });
            assert!(seen.chunks(RECORD).all(|record| record[0] != 0 && record == [record[0]; RECORD]));
            assert!(seen == fs::read(&path).unwrap());
        }
    });
}

#[test]
fn more_open_files_and_directories_than_the_daemon_has_descriptors() {
    rootless(|scene| {
        scene.init("").ok("ulimit -n 1024; cryptfs-mount --passfile pw v");
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: limit.maximum, ..limit },
        )
        .unwrap();
        let open = |number: usize| {
            fs::create_dir_all(scene.path(format!("v/top/{number}"))).unwrap();
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(0o400)
                .open(scene.path(format!("v/top/{number}/f")))
                .unwrap()
        };
        let files: Vec<_> = (0..1500).map(open).collect();
        scene.ok("mv v/top v/moved; rm v/moved/1?/f; mkdir -p v/$(printf 'deep/%.0s' {1..1500}); find v/deep -empty -execdir touch end ';'");
        // Each of these needs a descriptor for good. Too many are refused, and take nothing from the other files.
        let unnamed = || File::options().write(true).custom_flags(libc::O_TMPFILE).open(scene.path("v"));
        let unnamed: Vec<_> = (0..1500).map_while(|_| unnamed().ok()).collect();
        assert!((700..800).contains(&unnamed.len()), "{}", unnamed.len());
        assert_eq!(errno(fs::remove_file(scene.path("v/moved/7/f"))), Errno::NFILE);
        scene.ok("timeout 20 cryptfs status v; ls v/moved");
        let first = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&unnamed[0]));
        rustix::fs::linkat(CWD, first, CWD, scene.path("v/named"), AtFlags::SYMLINK_FOLLOW).unwrap();
        fs::remove_file(scene.path("v/moved/8/f")).unwrap();
        files.iter().zip(0u32..).for_each(|(file, number)| file.write_all_at(&number.to_le_bytes(), 0).unwrap());
        files.iter().for_each(|file| file.sync_all().unwrap());
        drop((files, unnamed));
        scene.unmount().ok("ulimit -n 1024; cryptfs-mount --passfile pw v");
        assert_eq!(fs::read(scene.path("v/moved/7/f")).unwrap(), 7u32.to_le_bytes());
        assert_eq!(scene.ok("find v -type f | wc -l; rm -rf v/*; ls v"), "1491");
    });
}

#[test]
fn a_file_with_many_names_is_reached_by_whichever_is_left() {
    rootless(|scene| {
        scene.init("").mount("").ok("mkdir v/d; echo linked > v/d/0");
        (1..3000).for_each(|number| fs::hard_link(scene.path("v/d/0"), scene.path(format!("v/d/{number}"))).unwrap());
        (0..3000)
            .filter(|&number| number != 1234)
            .for_each(|number| fs::remove_file(scene.path(format!("v/d/{number}"))).unwrap());
        assert_eq!(scene.ok("cat v/d/1234; stat -c %h v/d/1234"), "linked\n1");
    });
}
