//! Reads a pickle as data. Nothing is imported or called: a call becomes a node that names its callee.

use std::collections::HashMap;

use crate::format::cursor::{Cursor, little_endian};
use crate::format::{Parsed, Stop};

/// A node's place in its pickle. Nodes may be shared, and may form cycles.
pub(super) type Id = u32;

pub(super) enum Node<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a [u8]),
    /// A module and a name in it.
    Global(&'a [u8], &'a [u8]),
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values, in turns.
    Dict(Vec<Id>),
    Call(Box<Call>),
    /// Something kept outside the pickle.
    Persistent(Id),
    /// A value of no use here.
    Other,
}

pub(super) struct Call {
    pub callee: Id,
    pub arguments: Id,
    /// What was then stored in the result as in a dictionary.
    pub entries: Vec<Id>,
}

pub(super) struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    pub fn node(&self, id: Id) -> &Node<'a> {
        &self.nodes[id as usize]
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Node::List(items) = self.node(id) { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Node::Text(text) = self.node(id) { word(text) } else { None }
    }

    pub fn number(&self, id: Id) -> Option<u64> {
        if let Node::Int(number) = self.node(id) { u64::try_from(*number).ok() } else { None }
    }

    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        let Node::Global(module, name) = self.node(id) else { return None };
        word(module).zip(word(name))
    }

    /// The value of `key`, if `id` is a small dictionary.
    pub fn lookup(&self, id: Id, key: &str) -> Option<&Node<'a>> {
        let Node::Dict(entries) = self.node(id) else { return None };
        entries
            .as_chunks()
            .0
            .iter()
            .take(16)
            .find(|[name, _]| self.text(*name) == Some(key))
            .map(|[_, value]| self.node(*value))
    }
}

/// Text that is short enough to be a name. A node can be looked at millions of times, so each look must be cheap.
fn word(text: &[u8]) -> Option<&str> {
    (text.len() <= 256).then(|| str::from_utf8(text).ok())?
}

#[derive(Default)]
struct Machine<'a> {
    nodes: Vec<Node<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

fn malformed() -> Stop {
    Stop::invalid("its pickle is malformed")
}

/// Reads one pickle, and leaves the cursor after it.
pub(super) fn read<'a>(cursor: &mut Cursor<'a>) -> Parsed<Pickle<'a>> {
    let mut machine = Machine::default();
    loop {
        match cursor.u8()? {
            b'.' => return machine.pop().map(|root| Pickle { nodes: machine.nodes, root }),
            opcode => machine.step(opcode, cursor)?,
        }
    }
}

fn decimal<T: std::str::FromStr>(line: &[u8]) -> Parsed<T> {
    str::from_utf8(line).ok().and_then(|text| text.parse().ok()).ok_or_else(malformed)
}

/// The value that `opcode` spells out, if it is one that does.
fn literal<'a>(opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<Option<Node<'a>>> {
    let mut counted = |width: u64| {
        let len = little_endian(cursor.take(width)?);
        cursor.take(len)
    };
    Ok(Some(match opcode {
        b'U' | 0x8c => Node::Text(counted(1)?),
        b'T' | b'X' => Node::Text(counted(4)?),
        0x8d => Node::Text(counted(8)?),
        // Only protocol 0 has these. Their escapes can stay, since it never gives a tensor to be named.
        b'S' | b'V' => Node::Text(cursor.line()?),
        b'C' => counted(1).map(|_| Node::Other)?,
        b'B' | 0x8b => counted(4).map(|_| Node::Other)?,
        0x8e | 0x96 => counted(8).map(|_| Node::Other)?,
        0x8a => match counted(1)? {
            [] => Node::Int(0),
            [low @ .., high] if low.len() < 8 => {
                Node::Int(low.iter().rev().fold(high.cast_signed().into(), |sum, byte| sum << 8 | i64::from(*byte)))
            }
            _ => Node::Other,
        },
        b'N' => Node::None,
        0x88 | 0x89 => Node::Bool(opcode == 0x88),
        b'K' => Node::Int(cursor.u8()?.into()),
        b'M' => Node::Int(cursor.u16()?.into()),
        b'J' => Node::Int(cursor.u32()?.cast_signed().into()),
        b'I' | b'L' => match cursor.line()? {
            [b'0', digit] => Node::Bool(*digit == b'1'),
            line => decimal(line.strip_suffix(b"L").unwrap_or(line)).map_or(Node::Other, Node::Int),
        },
        b'G' => Node::Float(f64::from_be_bytes(cursor.array()?)),
        b'F' => Node::Float(decimal(cursor.line()?)?),
        b'c' => Node::Global(cursor.line()?, cursor.line()?),
        b')' | b']' | 0x8f => Node::List(Vec::new()),
        b'}' => Node::Dict(Vec::new()),
        _ => return Ok(None),
    }))
}

impl<'a> Machine<'a> {
    fn pop(&mut self) -> Parsed<Id> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_many(&mut self, count: usize) -> Parsed<Vec<Id>> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|start| *start >= floor);
        Ok(self.stack.split_off(start.ok_or_else(malformed)?))
    }

    fn pop_to_mark(&mut self) -> Parsed<Vec<Id>> {
        Ok(self.stack.split_off(self.marks.pop().ok_or_else(malformed)?))
    }

    fn top(&self) -> Parsed<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn call(&mut self, count: usize) -> Parsed<Node<'a>> {
        let parts = self.pop_many(count)?;
        Ok(Node::Call(Box::new(Call { callee: parts[0], arguments: parts[1], entries: Vec::new() })))
    }

    /// Stores `items` in what is on top of the stack: as keys and values, or else as a list's.
    fn fill(&mut self, items: Vec<Id>, as_entries: bool) -> Parsed<()> {
        let top = self.top()? as usize;
        match (&mut self.nodes[top], as_entries) {
            (_, true) if !items.len().is_multiple_of(2) => return Err(malformed()),
            (Node::List(held), false) | (Node::Dict(held), true) => held.extend(items),
            (Node::Call(call), true) => call.entries.extend(items),
            (Node::Call(_), false) => {}
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<()> {
        let node = match opcode {
            0x85..=0x87 => Node::List(self.pop_many(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::List(self.pop_to_mark()?),
            b'd' => Node::Dict(self.pop_to_mark()?),
            b'Q' => Node::Persistent(self.pop()?),
            // Protocol 0 turns the description of a storage into its `repr`.
            b'P' => {
                let what = "was saved with pickle protocol 0, which PyTorch cannot load either";
                return Err(Stop::unsupported(what, "save it again, without `pickle_protocol=0`"));
            }
            b'R' | 0x81 => self.call(2)?,
            0x92 => self.call(3)?,
            b'o' => self.pop_to_mark().map(|_| Node::Other)?,
            b'i' => cursor.line().and(cursor.line()).and(self.pop_to_mark()).map(|_| Node::Other)?,
            0x93 => match self.pop_many(2)?.iter().map(|id| &self.nodes[*id as usize]).collect::<Vec<_>>()[..] {
                [Node::Text(module), Node::Text(name)] => Node::Global(module, name),
                _ => return Err(malformed()),
            },
            _ => match literal(opcode, cursor)? {
                Some(node) => node,
                None => return self.rearrange(opcode, cursor),
            },
        };
        cursor.count_pickled()?;
        self.stack.push(self.nodes.len() as Id);
        self.nodes.push(node);
        Ok(())
    }

    /// Carries out an opcode that makes no new value.
    fn rearrange(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<()> {
        let mut slot = || match opcode {
            b'h' | b'q' => cursor.u8().map(u32::from),
            b'j' | b'r' => cursor.u32(),
            _ => decimal(cursor.line()?),
        };
        match opcode {
            b'h' | b'j' | b'g' => self.stack.push(*self.memo.get(&slot()?).ok_or_else(malformed)?),
            b'q' | b'r' | b'p' => _ = self.memo.insert(slot()?, self.top()?),
            0x94 => _ = self.memo.insert(self.memo.len() as u32, self.top()?),
            b'2' => self.stack.push(self.top()?),
            b'(' => self.marks.push(self.stack.len()),
            // An object's state is not looked into.
            b'0' | b'b' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            b'a' | b's' => {
                self.pop_many(if opcode == b's' { 2 } else { 1 }).and_then(|items| self.fill(items, opcode == b's'))?
            }
            b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.fill(items, opcode == b'u'))?,
            0x80 => _ = cursor.u8()?,
            0x95 => _ = cursor.u64()?,
            _ => return Err(Stop::invalid(format_args!("its pickle has the unknown opcode {opcode:#04x}"))),
        }
        // What takes memory is counted. An honest memo has at most one entry for each node.
        if b"hjg2(".contains(&opcode) {
            cursor.count_pickled()?;
        }
        if self.memo.len() > self.nodes.len() { Err(malformed()) } else { Ok(()) }
    }
}
