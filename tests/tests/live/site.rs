//! Debian's nginx in a guest, as a proxy between clients and a server that are both on the host. So
//! each request passes through a published port and a forwarded one.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use perfvisor_tests::fleet::eventually;
use perfvisor_tests::{Kernel, Missing, Running, Scratch, Series, Vm, unpacked_tool};

/// How many requests for `/meet` the server holds until it answers any.
pub const CROWD: usize = 200;
/// A silence that only a hang reaches, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(300);

const CONFIGURATION: &str = "
    user root; daemon off; master_process off; pid nginx.pid; error_log stderr crit;
    events { worker_connections 1000; }
    http {
        access_log off; client_max_body_size 0;
        client_body_temp_path .; proxy_temp_path .;
        fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
        proxy_buffering off; proxy_request_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
        client_body_buffer_size 64k; proxy_read_timeout 300; proxy_send_timeout 300;
        server {
            listen 127.0.0.1:80;
            location = /hello { return 200 hello; }
            location / { proxy_pass http://127.0.0.1:81; }
        }
    }";

pub struct Site {
    pub vm: Running,
    pub scratch: Scratch,
    address: SocketAddr,
}

impl Site {
    pub fn start(options: &[&str]) -> Result<Self, Missing> {
        let (kernel, nginx) = (Kernel::find(Series::V6_12)?, unpacked_tool("nginx")?);
        let scratch = Scratch::new();
        fs::copy(nginx, scratch.join("nginx")).unwrap();
        let configuration = scratch.write("nginx.conf", CONFIGURATION);
        let mut vm = (Vm::linux(&kernel).dir(scratch.path()).args(options))
            .args(["--publish", "0:80", "--forward", &format!("81:{}", serve())])
            .command(["./nginx", "-e", "stderr", "-p", ".", "-c", configuration.to_str().unwrap()])
            .spawn();
        let address = vm.wait_for_line("the guest's port 80 is at ").parse().unwrap();
        let mut site = Self { vm, scratch, address };
        eventually("nginx", || {
            site.vm.has_ended().then(|| site.vm.wait_for("nginx to stay up"));
            site.get("/hello").ok().filter(|body| body == "hello")
        });
        Ok(site)
    }

    pub fn send_head(&self, path: &str, length: u64) -> io::Result<TcpStream> {
        let mut socket = TcpStream::connect(self.address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let head = format!("POST {path} HTTP/1.0\r\ncontent-length: {length}\r\n\r\n");
        socket.write_all(head.as_bytes()).map(|()| socket)
    }

    pub fn get(&self, path: &str) -> io::Result<String> {
        io::read_to_string(skip_head(self.send_head(path, 0)?)?.1)
    }

    /// Sends `length` bytes to the server, and gets as many back. Both check every byte.
    pub fn exchange(&self, length: u64) {
        let socket = self.send_head(&format!("/exchange/{length}"), length).unwrap();
        send_pattern(&socket, length).unwrap();
        let (_, mut body) = skip_head(socket).unwrap();
        assert!(has_pattern(&mut body, length).unwrap() && body.read(&mut [0]).unwrap() == 0);
    }
}

/// The first line of an HTTP message, and its body.
fn skip_head(socket: TcpStream) -> io::Result<(String, BufReader<TcpStream>)> {
    let (mut reader, mut head) = (BufReader::new(socket), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? != 0 {}
    Ok((head.lines().next().unwrap_or_default().into(), reader))
}

/// Calls `use_block` for `length` bytes, in which no block is like another.
fn pattern(length: u64, mut use_block: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut block = vec![0; 100_003];
    fastrand::Rng::with_seed(19).fill(&mut block);
    (0..length).step_by(block.len()).try_for_each(|offset| {
        block[..8].copy_from_slice(&offset.to_le_bytes());
        use_block(&block[..block.len().min((length - offset) as usize)])
    })
}

pub fn send_pattern(mut socket: &TcpStream, length: u64) -> io::Result<()> {
    pattern(length, |block| socket.write_all(block))
}

fn has_pattern(body: &mut impl Read, length: u64) -> io::Result<bool> {
    let (mut arrived, mut is_same) = (Vec::new(), true);
    pattern(length, |block| {
        arrived.resize(block.len(), 0);
        body.read_exact(&mut arrived).map(|()| is_same &= arrived == block)
    })?;
    Ok(is_same)
}

/// Starts the host's server, and returns its port.
fn serve() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::listen(&listener, 2 * CROWD as i32).unwrap();
    let (port, crowd) = (listener.local_addr().unwrap().port(), Arc::new(Barrier::new(CROWD)));
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let crowd = Arc::clone(&crowd);
            thread::spawn(move || answer(socket, &crowd));
        }
    });
    port
}

fn answer(socket: TcpStream, crowd: &Barrier) -> io::Result<()> {
    const OK: &[u8] = b"HTTP/1.0 200 OK\r\n\r\n";
    let (request, mut body) = skip_head(socket)?;
    let path = request.split(' ').nth(1).unwrap_or_default();
    match path.split('/').collect::<Vec<_>>()[1..] {
        ["meet", number] => {
            crowd.wait();
            body.get_ref().write_all(&[OK, number.as_bytes()].concat())
        }
        ["exchange", length] => {
            let length = length.parse().unwrap();
            assert!(has_pattern(&mut body, length)?);
            body.get_ref().write_all(OK)?;
            send_pattern(body.get_ref(), length)
        }
        ["endless"] => body.get_ref().write_all(OK).and(send_pattern(body.get_ref(), u64::MAX)),
        // It never reads the body.
        _ => {
            thread::sleep(PATIENCE);
            Ok(())
        }
    }
}
