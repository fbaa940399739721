//! What a well-behaved kernel relies on.

use super::*;

/// So few that nodes lose their descriptors all the time.
const TIGHT: Limits = Limits { descriptors: 8, nodes: 10_000 };

#[test]
fn files_are_made_written_and_read() {
    let mut client = Client::new();
    let job = client.node("tmp/way/job");
    let folder = client.mkdir(job, "out").unwrap();
    let (file, fh) = client.create(folder, "perf.data", 0o600).unwrap();
    client.write(fh, OFlags::RDWR, b"samples").unwrap();

    assert_eq!(fs::read(client.host("tmp/way/job/out/perf.data")).unwrap(), b"samples");
    assert_eq!(client.contents(file).unwrap(), "samples");
    let attr = client.attr(file).unwrap();
    assert_eq!((attr.size, attr.mode, attr.uid, attr.gid), (7, libc::S_IFREG | 0o600, 0, 0));
}

#[test]
fn appends_go_after_what_the_host_has_written() {
    let mut client = Client::new();
    let file = client.node("work/file");
    let fh = client.open(file, OFlags::WRONLY | OFlags::APPEND).unwrap();
    fs::write(client.host("work/file"), "host,").unwrap();
    client.write(fh, OFlags::WRONLY | OFlags::APPEND, b"guest").unwrap();
    assert_eq!(client.contents(file).unwrap(), "host,guest");
}

#[test]
fn a_long_listing_is_complete() {
    let mut client = Client::new();
    let mut names: Vec<_> = (0..300).map(|index| format!("entry-{index}")).collect();
    names.iter().for_each(|name| fs::write(client.host("other").join(name), "").unwrap());
    names.push("file".into());
    names.sort();
    let other = client.node("other");
    assert_eq!(client.list(other).unwrap(), names);
}

#[test]
fn nodes_follow_renames_with_no_descriptor_to_hold_them() {
    let mut client = Client::with(&SHARES, TIGHT);
    let work = client.node("work");
    let mut made = Vec::new();
    for name in ["a", "b"] {
        let folder = client.mkdir(work, name).unwrap();
        let (file, fh) = client.create(folder, "file", 0o644).unwrap();
        client.write(fh, OFlags::RDWR, name.as_bytes()).unwrap();
        client.release(fh);
        made.push((file, name));
    }
    client.rename((work, "a"), (work, "c"), 0).unwrap();
    client.rename((work, "b"), (work, "c"), libc::RENAME_EXCHANGE).unwrap();
    client.node("etc/passwd");
    for (file, name) in made {
        assert_eq!(client.contents(file).unwrap(), name);
    }
}

#[test]
fn a_file_replaced_on_the_host_is_stale_and_not_another_file() {
    let mut client = Client::with(&SHARES, TIGHT);
    let old = client.node("work/file");
    fs::rename(client.host("work/file"), client.host("work/old")).unwrap();
    fs::write(client.host("work/file"), "new").unwrap();
    client.node("etc/passwd");

    assert_eq!(client.contents(old), Err(Errno::STALE));
    let new = client.node("work/file");
    assert_eq!(client.contents(new).unwrap(), "new");
    assert_eq!(client.node("work/old"), old);
    assert_eq!(client.contents(old).unwrap(), "work/file");
}

#[test]
fn an_open_file_outlives_its_name() {
    let mut client = Client::with(&SHARES, TIGHT);
    let work = client.node("work");
    let (file, fh) = client.create(work, "scratch", 0o600).unwrap();
    client.remove(FUSE_UNLINK, work, "scratch").unwrap();
    client.node("etc/passwd");
    client.write(fh, OFlags::RDWR, b"abc").unwrap();
    assert_eq!(client.attr(file).map(|attr| (attr.size, attr.nlink)), Ok((3, 0)));

    // The host is likely to use the same inode number again.
    client.release(fh);
    assert_ne!(client.create(work, "scratch", 0o600).unwrap().0, file);
}

#[test]
fn hard_links_are_one_node() {
    let mut client = Client::new();
    let (work, file) = (client.node("work"), client.node("work/file"));
    assert_eq!(client.link(file, work, "second"), Ok(file));
    assert_eq!(client.attr(file).unwrap().nlink, 2);
}

#[test]
fn the_later_share_of_a_folder_counts() {
    let mut client = Client::with(&[("/work", true), ("/work", false), ("/tmp", true)], ROOMY);
    let (work, tmp) = (client.node("work"), client.node("tmp"));
    assert_eq!(client.mkdir(work, "new"), Err(Errno::ROFS));
    client.mkdir(tmp, "new").unwrap();
    assert_eq!(client.list(tmp).unwrap(), ["new", "secret", "way"]);
}
