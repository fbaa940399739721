//! Requests that no honest kernel sends, and the rule that stops each.

use super::*;
use crate::virtio::fs::{ExportError, Stdio};

fn mode_on_host(client: &Client, path: &str) -> u32 {
    fs::symlink_metadata(client.host(path)).unwrap().mode() & 0o7777
}

#[test]
fn nothing_changes_outside_the_writable_shares() {
    let mut client = Client::new();
    let before = client.protected_files();
    for (folder, name) in [("etc", "passwd"), ("work/way/fixed", "file"), ("run/data", "file")] {
        let folder = client.node(folder);
        let file = client.lookup(folder, name).unwrap();
        let touch = SetattrIn { valid: FATTR_MTIME, ..SetattrIn::default() };
        let results = [
            client.open(file, OFlags::WRONLY).map(drop),
            client.open(file, OFlags::RDWR).map(drop),
            client.open(file, OFlags::ACCMODE).map(drop),
            client.open(file, OFlags::RDONLY | OFlags::TRUNC).map(drop),
            client.truncate(file),
            client.chmod(file, 0o777),
            client.chmod(folder, 0o777),
            client.setattr(file, touch),
            client.create(folder, name, 0o644).map(drop),
            client.create(folder, "new", 0o644).map(drop),
            client.mkdir(folder, "new").map(drop),
            client.mknod(folder, "new", libc::S_IFREG).map(drop),
            client.symlink(folder, "new", "x").map(drop),
            client.link(file, folder, "new").map(drop),
            client.remove(FUSE_UNLINK, folder, name),
            client.remove(FUSE_RMDIR, folder, name),
            client.rename((folder, name), (folder, "new"), 0),
            client.setxattr(file, "user.a"),
            client.call(FUSE_REMOVEXATTR, file, &[b"user.a\0"]).map(drop),
            client.call(FUSE_TMPFILE, folder, &[CreateIn::default().as_bytes()]).map(drop),
        ];
        assert_eq!(results, [Err(Errno::ROFS); 20]);

        // A handle for reading stays one, whichever node the request names.
        let fh = client.open(file, OFlags::RDONLY).unwrap();
        let writable = client.node("work/file");
        let cut = SetattrIn { valid: FATTR_SIZE | FATTR_FH, fh, ..SetattrIn::default() };
        let grow = FallocateIn { fh, length: 4096, ..FallocateIn::default() };
        assert_eq!(client.write(fh, OFlags::RDWR | OFlags::APPEND, b"x"), Err(Errno::BADF));
        assert_eq!(client.setattr(writable, cut), Err(Errno::BADF));
        assert_eq!(client.call(FUSE_FALLOCATE, writable, &[grow.as_bytes()]), Err(Errno::BADF));
    }
    assert_eq!(client.protected_files(), before);
}

#[test]
fn the_withheld_trees_show_only_the_way_to_shares() {
    let mut client = Client::with(&[("/", true), ("/tmp/way/job", true)], ROOMY);
    let expected: [(_, &[&str]); 6] = [
        ("proc", &[]),
        ("sys", &[]),
        ("dev", &[]),
        ("run", &[]),
        ("tmp", &["way"]),
        ("tmp/way", &["job"]),
    ];
    for (path, names) in expected {
        let folder = client.node(path);
        assert_eq!(client.list(folder).unwrap(), names);
        assert_eq!(client.lookup(folder, "secret"), Err(Errno::NOENT));
        assert_eq!(client.mkdir(folder, "new").is_ok(), path == "tmp/way" || path == "tmp");
        assert!(!client.host(path).join("new").exists());
    }
    // Not even under a writable root can they be given a name that is looked up on the host.
    assert_eq!(client.rename((ROOT_ID, "proc"), (ROOT_ID, "shown"), 0), Err(Errno::BUSY));
    let exchange = client.rename((ROOT_ID, "etc"), (ROOT_ID, "run"), libc::RENAME_EXCHANGE);
    assert_eq!(exchange, Err(Errno::BUSY));
}

#[test]
fn a_share_cannot_be_a_withheld_tree_or_lie_behind_a_link() {
    let client = Client::new();
    std::os::unix::fs::symlink("proc", client.host("alias")).unwrap();
    let export = |path: &str| {
        Exports::new(client.root.path(), &[Share { path: path.into(), is_writable: false }])
    };
    for path in ["/proc", "/sys", "/dev", "/dev/shm"] {
        assert!(matches!(export(path), Err(ExportError::Forbidden(..))), "{path}");
    }
    for path in ["/alias", "/work/../proc", "/etc/passwd"] {
        assert!(matches!(export(path), Err(ExportError::Open(..))), "{path}");
    }
}

#[test]
fn names_cannot_leave_their_folder() {
    let mut client = Client::new();
    let before = client.protected_files();
    let (work, file) = (client.node("work"), client.node("work/file"));
    let absolute = client.host("etc/passwd").into_os_string().into_string().unwrap();
    for name in ["", ".", "..", "../etc", "../etc/passwd", "way/fixed/file", &absolute] {
        let results = [
            client.lookup(work, name).map(drop),
            client.lookup(ROOT_ID, name).map(drop),
            client.create(work, name, 0o644).map(drop),
            client.mkdir(work, name).map(drop),
            client.mknod(work, name, libc::S_IFREG).map(drop),
            client.symlink(work, name, "x").map(drop),
            client.link(file, work, name).map(drop),
            client.remove(FUSE_UNLINK, work, name),
            client.remove(FUSE_RMDIR, work, name),
            client.rename((work, "file"), (work, name), 0),
            client.rename((work, name), (work, "new"), 0),
        ];
        assert_eq!(results, [Err(Errno::INVAL); 11], "{name:?}");
    }
    assert_eq!(client.protected_files(), before);
}

#[test]
fn symbolic_links_are_never_followed() {
    let mut client = Client::new();
    let before = client.protected_files();
    let work = client.node("work");
    let to_file = client.symlink(work, "to-file", "../etc/passwd").unwrap();
    let to_folder = client.symlink(work, "to-folder", "../proc").unwrap();
    client.symlink(work, "dangling", "../etc/new").unwrap();

    assert_eq!(client.call(FUSE_READLINK, to_file, &[]).unwrap(), b"../etc/passwd");
    assert_eq!(client.open(to_file, OFlags::RDONLY), Err(Errno::LOOP));
    assert_eq!(client.open(to_file, OFlags::RDWR), Err(Errno::LOOP));
    assert_eq!(client.truncate(to_file), Err(Errno::LOOP));
    assert_eq!(client.chmod(to_file, 0o777), Err(Errno::OPNOTSUPP));
    assert_eq!(client.create(work, "to-file", 0o644), Err(Errno::LOOP));
    assert_eq!(client.create(work, "dangling", 0o644), Err(Errno::LOOP));
    assert_eq!(client.lookup(to_folder, "secret"), Err(Errno::NOTDIR));
    assert_eq!(client.create(to_folder, "new", 0o644), Err(Errno::NOTDIR));
    assert_eq!(client.list(to_folder), Err(Errno::NOTDIR));

    // These two succeed, on the link itself.
    let touch = SetattrIn { valid: FATTR_MTIME, mtime: 42, ..SetattrIn::default() };
    client.setattr(to_file, touch).unwrap();
    assert_eq!(client.link(to_file, work, "second"), Ok(to_file));
    assert_eq!(fs::symlink_metadata(client.host("work/second")).unwrap().mtime(), 42);
    assert_eq!(client.protected_files(), before);
}

#[test]
fn a_folder_swapped_for_a_link_does_not_redirect_its_nodes() {
    let mut client = Client::with(&SHARES, Limits { descriptors: 8, ..ROOMY });
    let work = client.node("work");
    let folder = client.mkdir(work, "folder").unwrap();
    let (file, fh) = client.create(folder, "passwd", 0o644).unwrap();
    client.release(fh);
    fs::rename(client.host("work/folder"), client.host("work/moved")).unwrap();
    client.symlink(work, "folder", "../etc").unwrap();
    client.node("other/file");

    assert_eq!(client.truncate(file), Err(Errno::STALE));
    assert_eq!(client.create(folder, "new", 0o644), Err(Errno::STALE));
}

#[test]
fn nothing_crosses_between_shares() {
    let mut client = Client::new();
    let work = client.node("work");
    for foreign in ["etc/passwd", "work/way/fixed/file", "other/file"] {
        let file = client.node(foreign);
        assert_eq!(client.link(file, work, "mine"), Err(Errno::XDEV));
    }
    let (etc, other) = (client.node("etc"), client.node("other"));
    assert_eq!(client.rename((other, "file"), (work, "mine"), 0), Err(Errno::XDEV));
    assert_eq!(client.rename((etc, "passwd"), (work, "mine"), 0), Err(Errno::ROFS));
    assert_eq!(client.rename((work, "file"), (etc, "passwd"), 0), Err(Errno::ROFS));
}

#[test]
fn a_read_only_share_cannot_be_moved_aside() {
    let mut client = Client::new();
    let (work, way) = (client.node("work"), client.node("work/way"));
    client.mkdir(work, "decoy").unwrap();
    let results = [
        client.rename((way, "fixed"), (way, "aside"), 0),
        client.rename((work, "way"), (work, "aside"), 0),
        client.rename((work, "decoy"), (way, "fixed"), 0),
        client.rename((work, "decoy"), (work, "way"), libc::RENAME_EXCHANGE),
        client.remove(FUSE_RMDIR, way, "fixed"),
    ];
    assert_eq!(results, [Err(Errno::BUSY); 5]);
}

#[test]
fn special_files_are_never_opened_and_devices_never_made() {
    let mut client = Client::new();
    let work = client.node("work");
    for kind in [libc::S_IFCHR, libc::S_IFBLK, libc::S_IFDIR, libc::S_IFLNK, 0] {
        assert_eq!(client.mknod(work, "node", kind | 0o666), Err(Errno::PERM));
    }
    let whiteout = client.rename((work, "file"), (work, "new"), libc::RENAME_WHITEOUT);
    assert_eq!(whiteout, Err(Errno::INVAL));

    // Opening the FIFO would block for ever.
    for (name, kind) in [("fifo", libc::S_IFIFO), ("socket", libc::S_IFSOCK)] {
        let node = client.mknod(work, name, kind | 0o666).unwrap();
        assert_eq!(client.open(node, OFlags::RDONLY), Err(Errno::ACCESS));
        assert_eq!(client.open(node, OFlags::WRONLY), Err(Errno::ACCESS));
        assert_eq!(client.create(work, name, 0o644), Err(Errno::ACCESS));
        assert_eq!(client.truncate(node), Err(Errno::ACCESS));
        assert_eq!(client.list(node), Err(Errno::NOTDIR));
    }
}

#[test]
fn no_file_of_the_guests_making_is_setuid_or_somebody_elses() {
    let mut client = Client::new();
    let work = client.node("work");
    let (made, _) = client.create(work, "made", 0o6700).unwrap();
    assert_eq!(mode_on_host(&client, "work/made"), 0o700);
    client.mknod(work, "node", libc::S_IFREG | 0o6700).unwrap();
    assert_eq!(mode_on_host(&client, "work/node"), 0o700);
    client.chmod(made, 0o6755).unwrap();
    assert_eq!(mode_on_host(&client, "work/made"), 0o755);

    let file = client.node("work/file");
    let changes: [fn(&mut Client, u64); 2] = [
        |client, file| _ = client.open(file, OFlags::WRONLY).unwrap(),
        |client, file| client.truncate(file).unwrap(),
    ];
    for change in changes {
        fs::set_permissions(client.host("work/file"), fs::Permissions::from_mode(0o4755)).unwrap();
        client.contents(file).unwrap();
        assert_eq!(mode_on_host(&client, "work/file"), 0o4755);
        change(&mut client, file);
        assert_eq!(mode_on_host(&client, "work/file"), 0o755);
    }

    let chown = |valid, id| SetattrIn { valid, uid: id, gid: id, ..SetattrIn::default() };
    let on_host = |client: &Client| {
        fs::metadata(client.host("work/file")).map(|status| (status.uid(), status.gid())).unwrap()
    };
    let before = on_host(&client);
    client.setattr(file, chown(FATTR_UID, 4242)).unwrap();
    client.setattr(file, chown(FATTR_GID, 4343)).unwrap();
    assert_eq!(client.attr(file).map(|attr| (attr.uid, attr.gid)), Ok((4242, 4343)));
    assert_eq!(on_host(&client), before);
    for name in ["security.capability", "trusted.overlay.opaque", "system.posix_acl_access"] {
        assert_eq!(client.setxattr(file, name), Err(Errno::OPNOTSUPP));
    }
}

#[test]
fn descriptors_stay_within_their_limit() {
    let limits = Limits { descriptors: 40, ..ROOMY };
    let mut client = Client::with(&SHARES, limits);
    let at_rest = client.open_descriptors();
    let other = client.node("other");
    let mut handles = Vec::new();
    for index in 0..500 {
        fs::write(client.host(&format!("other/{index}")), "").unwrap();
        let file = client.lookup(other, &index.to_string()).unwrap();
        match client.open(file, OFlags::RDONLY) {
            Ok(fh) => handles.push(fh),
            Err(errno) => assert_eq!(errno, Errno::NFILE),
        }
    }
    assert_eq!(handles.len(), limits.handles());
    assert!(client.open_descriptors() - at_rest <= limits.descriptors);
    assert_eq!(client.create(other, "new", 0o644), Err(Errno::NFILE));
    assert!(!client.host("other/new").exists());

    client.release(handles[0]);
    client.create(other, "new", 0o644).unwrap();
    client.server.reset();
    assert_eq!(client.open_descriptors(), at_rest);
}

#[test]
fn nodes_stay_within_their_limit_and_come_back_when_forgotten() {
    let mut client = Client::with(&SHARES, Limits { nodes: 50, ..ROOMY });
    let fill = |client: &mut Client, name: &str| {
        let mut chain = vec![client.node("other")];
        while let Ok(node) = client.mkdir(chain[chain.len() - 1], name) {
            chain.push(node);
        }
        chain
    };
    let chain = fill(&mut client, "a");
    assert!((20..50).contains(&chain.len()));
    assert_eq!(client.walk("etc"), Err(Errno::NFILE));

    // Parents first, and by more than was counted.
    chain.iter().for_each(|&node| client.forget(node, u64::MAX));
    client.forget(ROOT_ID, u64::MAX);
    assert_eq!(client.attr(chain[1]).map(drop), Err(Errno::STALE));
    assert_eq!(fill(&mut client, "b").len(), chain.len());
}

#[test]
fn malformed_requests_are_refused() {
    let mut client = Client::new();
    let file = client.node("work/file");
    let fh = client.open(file, OFlags::RDWR).unwrap();
    let huge_read = ReadIn { fh, size: u32::MAX, ..ReadIn::default() };
    let far_read = ReadIn { fh, size: 1, offset: u64::MAX, ..ReadIn::default() };
    let short_write = WriteIn { fh, size: 100, ..WriteIn::default() };
    let results = [
        client.call(FUSE_LOOKUP, ROOT_ID, &[b"unterminated"]),
        client.call(FUSE_SETATTR, file, &[&[0; 8]]),
        client.call(FUSE_READ, file, &[huge_read.as_bytes()]),
        client.call(FUSE_READ, file, &[far_read.as_bytes()]),
        client.call(FUSE_WRITE, file, &[short_write.as_bytes(), b"x"]),
    ];
    assert_eq!(results.map(Result::err), [Some(Errno::INVAL); 5]);
    assert_eq!(client.lookup(ROOT_ID, &"x".repeat(256)), Err(Errno::NAMETOOLONG));
    assert_eq!(client.attr(0).map(drop), Err(Errno::STALE));
    assert_eq!(client.read(999), Err(Errno::BADF));
    assert_eq!(client.call(9999, ROOT_ID, &[]), Err(Errno::NOSYS));
    let endless = BatchForgetIn { count: u32::MAX, dummy: 0 };
    assert_eq!(client.send(FUSE_BATCH_FORGET, 0, &[endless.as_bytes()]), []);
}

#[test]
fn the_standard_streams_work_in_one_direction_only() {
    let mut client = Client::with(&[("/", true)], ROOMY);
    assert_eq!(client.walk("dev/stdin"), Err(Errno::NOENT));
    let open = |path| fs::File::options().read(true).append(true).open(client.host(path)).unwrap();
    let (input, output) = (open("tmp/secret"), open("run/secret"));
    client.server.stdio = Stdio { input: Some(input.into()), output: Some(Box::new(output)) };
    let (input, output) = (client.node("dev/stdin"), client.node("dev/stdout"));
    let read = ReadIn { size: 100, ..ReadIn::default() };
    let write = WriteIn { size: 1, ..WriteIn::default() };

    assert_eq!(client.call(FUSE_READ, input, &[read.as_bytes()]).unwrap(), b"tmp/secret");
    assert_eq!(client.call(FUSE_WRITE, input, &[write.as_bytes(), b"!"]), Err(Errno::BADF));
    assert_eq!(client.truncate(input), Err(Errno::BADF));
    assert_eq!(client.link(input, ROOT_ID, "mine"), Err(Errno::STALE));
    assert_eq!(client.call(FUSE_READ, output, &[read.as_bytes()]), Err(Errno::BADF));
    client.truncate(output).unwrap();
    client.call(FUSE_WRITE, output, &[write.as_bytes(), b"!"]).unwrap();
    assert_eq!(fs::read(client.host("tmp/secret")).unwrap(), b"tmp/secret");
    assert_eq!(fs::read(client.host("run/secret")).unwrap(), b"run/secret!");
}
