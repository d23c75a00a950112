//! HTTP/1.1 by hand, since a library would hide what these tests look at.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::PATIENCE;

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(String, String)>,
}

impl Message {
    pub fn status(&self) -> u16 {
        self.first_line.split(' ').nth(1).unwrap().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn trailer(&self, name: &str) -> Option<&str> {
        self.trailers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn id(&self) -> &str {
        self.header("x-submeter-id").unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    /// The receipt in a stream's comment.
    pub fn comment(&self) -> Value {
        serde_json::from_str(self.text().lines().find_map(|line| line.strip_prefix(": energy ")).unwrap()).unwrap()
    }

    /// Reads one more piece of the body, and returns whether that was the last.
    pub fn read_piece(&mut self, reader: &mut impl BufRead) -> io::Result<bool> {
        let is_chunked = self.header("transfer-encoding").is_some();
        let size = match is_chunked {
            true => usize::from_str_radix(&line(reader)?, 16).unwrap(),
            false => self.header("content-length").map_or(0, |length| length.parse().unwrap()),
        };
        let start = self.body.len();
        self.body.resize(start + size, 0);
        reader.read_exact(&mut self.body[start..])?;
        if is_chunked {
            self.trailers = fields(reader)?;
        }
        Ok(!is_chunked || size == 0)
    }

    pub fn read_body(mut self, reader: &mut impl BufRead) -> io::Result<Self> {
        while !self.read_piece(reader)? {}
        Ok(self)
    }
}

fn line(reader: &mut impl BufRead) -> io::Result<String> {
    reader.lines().next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
}

fn fields(reader: &mut impl BufRead) -> io::Result<Vec<(String, String)>> {
    let mut fields = Vec::new();
    while let Some((name, value)) = line(reader)?.split_once(':') {
        fields.push((name.to_lowercase(), value.trim().to_owned()));
    }
    Ok(fields)
}

pub fn read_head(reader: &mut impl BufRead) -> io::Result<Message> {
    Ok(Message { first_line: line(reader)?, headers: fields(reader)?, ..Message::default() })
}

pub struct Client {
    pub socket: BufReader<TcpStream>,
    /// As far as it has been read.
    pub so_far: Option<Message>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_nodelay(true)?;
        Ok(Self { socket: BufReader::new(socket), so_far: None })
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        // A connection that has failed shows as much when it is read.
        self.socket.get_mut().write_all(bytes.as_ref()).ok();
        self
    }

    pub fn send(mut self, method_and_path: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Self {
        let (body, headers) = (body.as_ref(), headers.iter().flat_map(|line| [line, "\r\n"]).collect::<String>());
        let host = if headers.contains("host:") { "" } else { "host: localhost\r\n" };
        let head = format!("{method_and_path} HTTP/1.1\r\n{host}{headers}content-length: {}\r\n\r\n", body.len());
        self.write([head.as_bytes(), body].concat());
        self
    }

    pub fn read_until(&mut self, text: &str) -> &Message {
        let response = self.so_far.get_or_insert_with(|| read_head(&mut self.socket).unwrap());
        while !response.text().contains(text) {
            assert!(!response.read_piece(&mut self.socket).unwrap(), "{text:?} is not in {}", response.text());
        }
        response
    }

    /// An error if the body does not reach its end.
    pub fn try_response(&mut self) -> io::Result<Message> {
        self.so_far.take().map_or_else(|| read_head(&mut self.socket), Ok)?.read_body(&mut self.socket)
    }

    pub fn response(&mut self) -> Message {
        self.try_response().unwrap()
    }

    /// All that arrives until the connection closes.
    pub fn rest(&mut self) -> String {
        let mut rest = String::new();
        self.socket.read_to_string(&mut rest).unwrap();
        rest
    }
}
