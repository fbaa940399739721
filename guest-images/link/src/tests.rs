//! Both ends of a link, joined by a socket pair.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::link::WINDOW;
use crate::message::Frame;
use crate::*;

struct End {
    link: Arc<Link>,
    messages: mpsc::Receiver<io::Result<Message>>,
    connections: mpsc::Receiver<Option<Connection>>,
}

impl End {
    fn new(make: fn(UnixStream) -> Link, mut socket: UnixStream) -> Self {
        let link = Arc::new(make(socket.try_clone().unwrap()));
        let (sender, messages) = mpsc::channel();
        let receiver = Arc::clone(&link);
        let (acceptor, connections) = mpsc::channel();
        thread::spawn(move || {
            loop {
                match receiver.receive(&mut socket) {
                    Ok(Message::Connect(number, _)) => _ = acceptor.send(receiver.accept(number)),
                    message => {
                        if sender.send(message).is_err() {
                            break;
                        }
                    }
                }
            }
        });
        Self { link, messages, connections }
    }

    fn next(&self) -> io::Result<Message> {
        self.messages.recv().unwrap()
    }
}

fn host_and_guest() -> (End, End) {
    let (host, guest) = UnixStream::pair().unwrap();
    (End::new(Link::host, host), End::new(Link::guest, guest))
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_job_arrives_as_it_was_sent() {
    let (host, guest) = host_and_guest();
    let job = Job {
        host_flaws: Some(HostFlaws {
            verdicts: vec![("tsa".into(), "Vulnerable".into())],
            runs_kernel: true,
        }),
        arguments: vec!["".into(), OsString::from_vec(vec![0xFF; 200_000])],
        environment: vec![("A".into(), "b\nc".into())],
        directory: "/a b".into(),
        umask: 0o27,
        mounts: vec![Mount { path: "/".into(), is_writable: true }],
        late_cpus: 3,
        limits: vec![ResourceLimit { resource: 7, soft: 1024, hard: u64::MAX }],
        host_mounts: vec!["/boot".into()],
        folders: vec!["/tmp/home".into()],
        input: Carrier::File,
        input_offset: 1 << 40,
        output: Carrier::Socket,
        terminal: Some(WindowSize { rows: 24, columns: 80 }),
        merges_errors: true,
        now: Duration::new(1_700_000_000, 123),
        perf_event: Some(vec![1, 2, 3]),
        forwarded_ports: vec![80, 65_535],
    };
    host.link.send(Message::Start(job.clone().into())).unwrap();
    assert_eq!(guest.next().unwrap(), Message::Start(job.into()));
}

#[test]
fn a_stalled_stream_holds_back_nothing_but_itself() {
    let (host, guest) = host_and_guest();
    let data = pattern(10 * WINDOW);
    thread::scope(|scope| {
        let stalled = scope.spawn(|| guest.link.send_stream(Stream::Output, &data[..]));
        scope.spawn(|| guest.link.send_stream(Stream::Error, &data[..]));

        let mut errors = Vec::new();
        host.link.receive_stream(Stream::Error, &mut errors).unwrap();
        assert!(errors == data);
        guest.link.send(Message::Ready).unwrap();
        assert_eq!(host.next().unwrap(), Message::Ready);
        assert!(!stalled.is_finished());

        let mut output = Vec::new();
        host.link.receive_stream(Stream::Output, &mut output).unwrap();
        assert!(output == data);
    });
}

#[test]
fn a_failing_sink_stops_an_endless_source() {
    let (host, guest) = host_and_guest();
    thread::scope(|scope| {
        scope.spawn(|| guest.link.send_stream(Stream::Output, io::repeat(b'y')).unwrap());
        let error = host.link.receive_stream(Stream::Output, &mut [0; 10][..]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WriteZero);
    });
}

#[test]
fn a_guest_that_ignores_the_window_is_cut_off() {
    let (host, guest) = host_and_guest();
    for _ in 0..=WINDOW / 1024 {
        guest.link.send_frame(&Frame::Data(Stream::Output, vec![0; 1024])).unwrap();
    }
    assert_eq!(host.next().unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
fn malformed_frames_are_errors() {
    let frames: [&[u8]; 5] = [
        &[0xFF, 0xFF, 0xFF, 0xFF],
        &[0, 0, 0, 0],
        &[1, 0, 0, 0, 99],
        &[2, 0, 0, 0, 6, 5],
        &[5, 0, 0, 0, 1, 0xFF, 0xFF, 0xFF, 0xFF],
    ];
    for frame in frames {
        let error = Link::host(io::sink()).receive(&mut frame.chain(io::repeat(0))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData, "{frame:?}");
    }
}

/// The peer of a socket that `connection` carries.
fn peer_of(connection: Connection) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (socket, _) = listener.accept().unwrap();
    thread::spawn(move || connection.carry(socket));
    peer
}

fn client_and_server(host: &End, guest: &End) -> (TcpStream, TcpStream) {
    let client = peer_of(host.link.connect(Target::Port(80)).unwrap());
    (client, peer_of(guest.connections.recv().unwrap().unwrap()))
}

#[test]
fn each_direction_of_a_connection_ends_by_itself() {
    let (host, guest) = host_and_guest();
    let (mut client, mut server) = client_and_server(&host, &guest);
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(&server).unwrap(), "question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(io::read_to_string(&client).unwrap(), "answer");
}

#[test]
fn a_connection_that_is_cut_short_does_not_look_whole() {
    let (host, guest) = host_and_guest();
    let assert_reset = |client| {
        assert_eq!(io::read_to_string(client).unwrap_err().kind(), ErrorKind::ConnectionReset);
    };
    let (client, server) = client_and_server(&host, &guest);
    rustix::net::sockopt::set_socket_linger(&server, Some(Duration::ZERO)).unwrap();
    drop(server);
    assert_reset(client);

    let client = peer_of(host.link.connect(Target::Exec).unwrap());
    drop(guest.connections.recv().unwrap());
    assert_reset(client);

    let (client, _server) = client_and_server(&host, &guest);
    host.link.close();
    assert_reset(client);
}

#[test]
fn a_guest_gets_only_so_many_connections_and_no_number_twice() {
    let (host, guest) = host_and_guest();
    let mut accepted = Vec::new();
    for number in (0..2 * MAX_CONNECTIONS as u64).map(|index| index.saturating_sub(9)) {
        guest.link.send(Message::Connect(number, Target::Port(1))).unwrap();
        accepted.extend(host.connections.recv().unwrap().map(|connection| (number, connection)));
    }
    assert!(accepted.iter().map(|(number, _)| *number).eq(0..MAX_CONNECTIONS as u64));
}
