//! The folders that the guest changes for itself alone, and the files that it is denied.

use super::*;

impl Client {
    fn kept_files(&self) -> Vec<String> {
        let files = all_files(self.kept.path()).into_iter().filter(|(_, status)| !status.is_dir());
        let name = |path: PathBuf| path.strip_prefix(&self.kept).unwrap().display().to_string();
        let mut names: Vec<_> = files.map(|(path, _)| name(path)).collect();
        names.sort();
        names
    }

    fn append(&mut self, path: &str, data: &[u8]) {
        let (node, flags) = (self.node(path), OFlags::WRONLY | OFlags::APPEND);
        let fh = self.open(node, flags).unwrap();
        self.write(fh, flags, data).unwrap();
        self.release(fh);
    }

    fn cat(&mut self, path: &str) -> Result<String> {
        self.walk(path).and_then(|node| self.contents(node))
    }

    fn ls(&mut self, path: &str) -> Result<Vec<String>> {
        self.walk(path).and_then(|node| self.list(node))
    }
}

#[test]
fn a_changed_file_is_a_copy_under_the_same_node() {
    let mut client = Client::new();
    let before = client.protected_files();
    let file = client.node("home/a/b/file");
    let (inode, reader) = (client.attr(file).unwrap().ino, client.open(file, OFlags::RDONLY));
    client.append("home/a/b/file", b"+");
    client.forget(file, u64::MAX);

    assert_eq!((client.node("home/a/b/file"), client.attr(file).unwrap().ino), (file, inode));
    assert_eq!(client.read(reader.unwrap()).unwrap(), b"home/a/b/file+");
    assert_eq!(client.ls("home/a").unwrap(), ["b", "file"]);
    assert_eq!(client.kept_files(), ["home/a/b/file"]);
    assert_eq!(client.protected_files(), before);
}

#[test]
fn the_base_can_be_moved_removed_and_replaced() {
    let mut client = Client::new();
    let before = client.protected_files();
    let (home, a) = (client.node("home"), client.node("home/a"));
    assert_eq!(client.mkdir(home, "a"), Err(Errno::EXIST));
    assert_eq!(client.remove(FUSE_RMDIR, home, "a"), Err(Errno::NOTEMPTY));
    assert_eq!(
        client.rename((a, "file"), (home, "file"), libc::RENAME_NOREPLACE),
        Err(Errno::EXIST)
    );

    let own = client.mkdir(home, "own").unwrap();
    client.rename((home, "a"), (own, "moved"), 0).unwrap();
    assert_eq!(client.walk("home/a"), Err(Errno::NOENT));
    assert_eq!(client.cat("home/own/moved/b/file").unwrap(), "home/a/b/file");
    assert_eq!(client.remove(FUSE_RMDIR, own, "moved"), Err(Errno::NOTEMPTY));
    client.rename((a, "file"), (home, "file"), libc::RENAME_EXCHANGE).unwrap();
    assert_eq!(client.cat("home/file").unwrap(), "home/a/file");
    assert_eq!(client.cat("home/own/moved/file").unwrap(), "home/file");

    let b = client.node("home/own/moved/b");
    client.remove(FUSE_UNLINK, b, "file").unwrap();
    client.remove(FUSE_RMDIR, a, "b").unwrap();
    assert_eq!(client.list(a).unwrap(), ["file"]);
    client.mkdir(home, "a").unwrap();
    assert_eq!(client.ls("home/a").unwrap(), [""; 0]);
    assert_eq!(client.list(home).unwrap(), [".ssh", "a", "file", "own", "secret"]);
    assert_eq!(client.kept_files(), ["home/file", "home/own/moved/file"]);
    assert_eq!(client.protected_files(), before);
}

#[test]
fn a_listing_of_both_layers_misses_nothing_while_it_is_being_removed() {
    let mut client = Client::new();
    let folder = client.node("home/a/b");
    for index in 0..150 {
        fs::write(client.host(&format!("home/a/b/base-{index}")), "").unwrap();
        client.mknod(folder, &format!("own-{index}"), libc::S_IFREG | 0o644).unwrap();
    }
    let fh = parse::<OpenOut>(client.call(FUSE_OPENDIR, folder, &[]).unwrap()).fh;
    let (mut offset, mut removed) = (0, 0);
    // A kernel whose caller has little room takes only the first entry of a reply.
    while let Ok((entry, rest)) = Dirent::read_from_prefix(
        &client
            .call(
                FUSE_READDIR,
                folder,
                &[ReadIn { fh, offset, size: 4096, ..ReadIn::default() }.as_bytes()],
            )
            .unwrap(),
    ) {
        let name = str::from_utf8(&rest[..entry.namelen as usize]).unwrap();
        removed += usize::from(client.remove(FUSE_UNLINK, folder, name).is_ok());
        offset = entry.off;
    }
    assert_eq!((removed, client.list(folder).unwrap().len()), (301, 0));
}

#[test]
fn what_other_users_cannot_read_is_denied_outside_the_shares() {
    let mut client = Client::new();
    for path in ["etc/secret", "home/secret", "home/.ssh/secret", "work/me/.ssh/secret"] {
        assert_eq!(client.cat(path), Err(Errno::ACCESS), "{path}");
    }
    let denied = |path, is_folder| Event::Denied { path: client.host(path), is_folder };
    let events: Vec<_> = client.events.try_iter().collect();
    assert_eq!(
        [&events[0], &events[2]],
        [&denied("etc/secret", false), &denied("home/.ssh", true)]
    );
    assert_eq!(client.ls("home/.ssh"), Err(Errno::ACCESS));

    // Nor can a copy be had.
    let [home, keys, secret] = ["home", "home/.ssh", "home/secret"].map(|path| client.node(path));
    let results = [
        client.chmod(secret, 0o644),
        client.chmod(keys, 0o755),
        client.open(secret, OFlags::RDWR).map(drop),
        client.link(secret, home, "mine").map(drop),
        client.rename((home, "secret"), (home, "mine"), 0),
        client.rename((home, ".ssh"), (home, "mine"), 0),
        client.create(keys, "new", 0o644).map(drop),
        client.call(FUSE_GETXATTR, secret, &[&[0; 8], b"user.a\0"]).map(drop),
    ];
    assert_eq!(results, [Err(Errno::ACCESS); 8]);
    assert_eq!(client.kept_files(), [""; 0]);

    assert_eq!(client.cat("home/file").unwrap(), "home/file");
    assert_eq!(client.cat("work/me/own").unwrap(), "work/me/own");
}

#[test]
fn a_private_folder_leads_to_its_shares_and_to_nothing_else() {
    let mut client = Client::with(&[("/home/a/b", false)], ROOMY);
    set_mode(&client.host("home/a"), 0o750);
    set_mode(&client.host("home/a/b/file"), 0o600);
    assert_eq!(client.cat("home/a/b/file").unwrap(), "home/a/b/file");
    assert_eq!(client.walk("home/a/file"), Err(Errno::ACCESS));
    assert_eq!(client.walk("home/a/absent"), Err(Errno::ACCESS));
    assert_eq!(client.ls("home/a"), Err(Errno::ACCESS));
    let home = client.node("home");
    assert_eq!(client.rename((home, "a"), (home, "aside"), 0), Err(Errno::BUSY));
}

#[test]
fn in_a_shared_home_only_the_dot_entries_are_overlaid() {
    let mut client = Client::new();
    let before = client.protected_files();
    let (work, home) = (client.node("work"), client.node("work/me"));
    for path in ["work/me/own", "work/me/.profile", "work/me/.cache/file"] {
        client.append(path, b"+");
        assert_eq!(client.cat(path).unwrap(), format!("{path}+"));
    }
    client.create(home, ".new", 0o644).unwrap();
    client.create(home, "new", 0o644).unwrap();
    client.rename((home, ".profile"), (home, ".old"), 0).unwrap();

    let profile = client.node("work/me/.old");
    assert_eq!(client.link(profile, home, "mine"), Err(Errno::XDEV));
    assert_eq!(client.rename((home, "new"), (home, ".bashrc"), 0), Err(Errno::XDEV));
    assert_eq!(client.rename((home, ".cache"), (home, "cache"), 0), Err(Errno::XDEV));
    assert_eq!(client.rename((work, "me"), (work, "aside"), 0), Err(Errno::BUSY));
    assert_eq!(client.list(home).unwrap(), [".cache", ".new", ".old", ".ssh", "new", "own"]);
    assert_eq!(client.kept_files(), ["work/me/.cache/file", "work/me/.new", "work/me/.old"]);
    assert_eq!(fs::read(client.host("work/me/own")).unwrap(), b"work/me/own+");
    assert_eq!(client.protected_files(), before);
}
