//! Reads a pickle as data. Nothing is imported or called: a call becomes a node that names its callee.
//!
//! A pickle is a program for a stack machine. Running it here builds a graph of [`Node`]s in place of Python objects.

use std::collections::HashMap;

use super::opcodes as op;
use crate::format::cursor::{Cursor, little_endian};
use crate::format::{Parsed, Stop};

/// A node's index in its pickle. Nodes may be shared, and may form cycles.
pub(super) type Id = u32;

/// A Python object, as far as it matters for finding tensors.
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
    /// A dictionary: a key, its value, the next key, and so on.
    Dict(Vec<Id>),
    Call(Box<Call>),
    /// A reference to something that is kept outside the pickle, as a storage is. The node inside describes it.
    Persistent(Id),
    /// Any other value.
    Other,
}

/// The result of a call that was not made.
pub(super) struct Call {
    pub callee: Id,
    pub arguments: Id,
    /// The keys and values that were then stored in the result, as they are in an `OrderedDict`.
    pub entries: Vec<Id>,
}

/// A parsed pickle. Its methods return `None` for a node of another type than they expect.
pub(super) struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    /// The object that was pickled.
    pub root: Id,
}

impl<'a> Pickle<'a> {
    pub fn node(&self, id: Id) -> &Node<'a> {
        &self.nodes[id as usize]
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Node::List(items) = self.node(id) { Some(items) } else { None }
    }

    /// The text of a string that is short enough to be a name.
    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Node::Text(text) = self.node(id) { short_text(text) } else { None }
    }

    /// An integer that is not negative.
    pub fn number(&self, id: Id) -> Option<u64> {
        if let Node::Int(number) = self.node(id) { u64::try_from(*number).ok() } else { None }
    }

    /// The module and the name of a class or a function.
    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        let Node::Global(module, name) = self.node(id) else { return None };
        short_text(module).zip(short_text(name))
    }

    /// The value of `key`, if it is among the first 16 entries of the dictionary `id`.
    pub fn lookup(&self, id: Id, key: &str) -> Option<&Node<'a>> {
        let Node::Dict(entries) = self.node(id) else { return None };
        let (pairs, _) = entries.as_chunks();
        let [_, value] = pairs.iter().take(16).find(|[name, _]| self.text(*name) == Some(key))?;
        Some(self.node(*value))
    }
}

/// `bytes` as text, if they are short enough to be a name. A crafted file can have one node looked at millions of
/// times, so each look must be cheap.
fn short_text(bytes: &[u8]) -> Option<&str> {
    if bytes.len() <= 256 { str::from_utf8(bytes).ok() } else { None }
}

#[derive(Default)]
struct Machine<'a> {
    nodes: Vec<Node<'a>>,
    stack: Vec<Id>,
    /// The height of the stack at each `MARK` that is still open.
    marks: Vec<usize>,
    /// The nodes that the pickle has saved for later, by the numbers that it gave them.
    memo: HashMap<u32, Id>,
}

fn malformed() -> Stop {
    Stop::invalid("its pickle is malformed")
}

/// Reads one pickle, and leaves the cursor after it.
pub(super) fn read<'a>(cursor: &mut Cursor<'a>) -> Parsed<Pickle<'a>> {
    let mut machine = Machine::default();
    loop {
        let opcode = cursor.u8()?;
        if opcode == op::STOP {
            let root = machine.pop()?;
            return Ok(Pickle { nodes: machine.nodes, root });
        }
        machine.step(opcode, cursor)?;
    }
}

fn decimal<T: std::str::FromStr>(line: &[u8]) -> Parsed<T> {
    str::from_utf8(line).ok().and_then(|text| text.parse().ok()).ok_or_else(malformed)
}

/// Reads the value that follows `opcode`, if that opcode makes a value without using the stack.
fn literal<'a>(opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<Option<Node<'a>>> {
    // The bytes that follow their own length, which is a number of `width` bytes.
    let mut counted = |width: u64| {
        let len = little_endian(cursor.take(width)?);
        cursor.take(len)
    };
    Ok(Some(match opcode {
        op::SHORT_BINSTRING | op::SHORT_BINUNICODE => Node::Text(counted(1)?),
        op::BINSTRING | op::BINUNICODE => Node::Text(counted(4)?),
        op::BINUNICODE8 => Node::Text(counted(8)?),
        // Only protocol 0 has these. Their escapes are not undone, since a tensor in that protocol is refused anyway.
        op::STRING | op::UNICODE => Node::Text(cursor.line()?),
        op::SHORT_BINBYTES => counted(1).map(|_| Node::Other)?,
        op::BINBYTES | op::LONG4 => counted(4).map(|_| Node::Other)?,
        op::BINBYTES8 | op::BYTEARRAY8 => counted(8).map(|_| Node::Other)?,
        // A signed little-endian number of any length.
        op::LONG1 => match counted(1)? {
            [] => Node::Int(0),
            [low @ .., high] if low.len() < 8 => {
                Node::Int(low.iter().rev().fold(high.cast_signed().into(), |sum, byte| sum << 8 | i64::from(*byte)))
            }
            _ => Node::Other,
        },
        op::NONE => Node::None,
        op::NEWTRUE => Node::Bool(true),
        op::NEWFALSE => Node::Bool(false),
        op::BININT1 => Node::Int(cursor.u8()?.into()),
        op::BININT2 => Node::Int(cursor.u16()?.into()),
        op::BININT => Node::Int(cursor.u32()?.cast_signed().into()),
        op::INT | op::LONG => match cursor.line()? {
            // Before protocol 2, `00` and `01` stand for False and True.
            [b'0', digit] => Node::Bool(*digit == b'1'),
            line => decimal(line.strip_suffix(b"L").unwrap_or(line)).map_or(Node::Other, Node::Int),
        },
        op::BINFLOAT => Node::Float(f64::from_be_bytes(cursor.array()?)),
        op::FLOAT => Node::Float(decimal(cursor.line()?)?),
        op::GLOBAL => Node::Global(cursor.line()?, cursor.line()?),
        op::EMPTY_TUPLE | op::EMPTY_LIST | op::EMPTY_SET => Node::List(Vec::new()),
        op::EMPTY_DICT => Node::Dict(Vec::new()),
        _ => return Ok(None),
    }))
}

/// Reads the number that follows one of the opcodes that get from the memo or put into it.
fn memo_key(opcode: u8, cursor: &mut Cursor<'_>) -> Parsed<u32> {
    match opcode {
        op::BINGET | op::BINPUT => cursor.u8().map(u32::from),
        op::LONG_BINGET | op::LONG_BINPUT => cursor.u32(),
        _ => decimal(cursor.line()?),
    }
}

impl<'a> Machine<'a> {
    fn pop(&mut self) -> Parsed<Id> {
        Ok(self.pop_many(1)?[0])
    }

    /// Pops `count` nodes, which must all lie above the last mark. The topmost comes last.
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

    /// Pops `count` nodes, of which the first is a callee and the second its arguments.
    fn pop_call(&mut self, count: usize) -> Parsed<Node<'a>> {
        let parts = self.pop_many(count)?;
        Ok(Node::Call(Box::new(Call { callee: parts[0], arguments: parts[1], entries: Vec::new() })))
    }

    /// Appends `items` to the list on top of the stack. They are dropped if that is some other object's result.
    fn append(&mut self, items: Vec<Id>) -> Parsed<()> {
        let top = self.top()? as usize;
        match &mut self.nodes[top] {
            Node::List(list) => list.extend(items),
            Node::Call(_) => {}
            _ => return Err(malformed()),
        }
        Ok(())
    }

    /// Stores `entries`, which are keys and values, in the dictionary or the call's result on top of the stack.
    fn set_items(&mut self, entries: Vec<Id>) -> Parsed<()> {
        if !entries.len().is_multiple_of(2) {
            return Err(malformed());
        }
        let top = self.top()? as usize;
        match &mut self.nodes[top] {
            Node::Dict(dictionary) => dictionary.extend(entries),
            Node::Call(call) => call.entries.extend(entries),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    /// Carries out one opcode.
    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<()> {
        let node = match opcode {
            op::TUPLE1 => Node::List(self.pop_many(1)?),
            op::TUPLE2 => Node::List(self.pop_many(2)?),
            op::TUPLE3 => Node::List(self.pop_many(3)?),
            op::TUPLE | op::LIST | op::FROZENSET => Node::List(self.pop_to_mark()?),
            op::DICT => Node::Dict(self.pop_to_mark()?),
            op::BINPERSID => Node::Persistent(self.pop()?),
            // Protocol 0 turns the description of a storage into its `repr`.
            op::PERSID => {
                let what = "was saved with pickle protocol 0, which PyTorch cannot load either";
                return Err(Stop::unsupported(what, "save it again, without `pickle_protocol=0`"));
            }
            op::REDUCE | op::NEWOBJ => self.pop_call(2)?,
            op::NEWOBJ_EX => self.pop_call(3)?,
            op::OBJ => self.pop_to_mark().map(|_| Node::Other)?,
            op::INST => {
                let _module = cursor.line()?;
                let _class = cursor.line()?;
                self.pop_to_mark()?;
                Node::Other
            }
            op::STACK_GLOBAL => {
                let parts = self.pop_many(2)?;
                match (&self.nodes[parts[0] as usize], &self.nodes[parts[1] as usize]) {
                    (Node::Text(module), Node::Text(name)) => Node::Global(module, name),
                    _ => return Err(malformed()),
                }
            }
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

    /// Carries out an opcode that makes no new node.
    fn rearrange(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<()> {
        match opcode {
            op::GET | op::BINGET | op::LONG_BINGET => {
                let key = memo_key(opcode, cursor)?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            op::PUT | op::BINPUT | op::LONG_BINPUT => _ = self.memo.insert(memo_key(opcode, cursor)?, self.top()?),
            op::MEMOIZE => _ = self.memo.insert(self.memo.len() as u32, self.top()?),
            op::DUP => self.stack.push(self.top()?),
            op::MARK => self.marks.push(self.stack.len()),
            // `BUILD` would set an object's state, in which no tensors are looked for.
            op::POP | op::BUILD => _ = self.pop()?,
            op::POP_MARK => _ = self.pop_to_mark()?,
            op::APPEND => self.pop_many(1).and_then(|item| self.append(item))?,
            op::APPENDS | op::ADDITEMS => self.pop_to_mark().and_then(|items| self.append(items))?,
            op::SETITEM => self.pop_many(2).and_then(|entry| self.set_items(entry))?,
            op::SETITEMS => self.pop_to_mark().and_then(|entries| self.set_items(entries))?,
            op::PROTO => _ = cursor.u8()?,
            op::FRAME => _ = cursor.u64()?,
            _ => return Err(Stop::invalid(format_args!("its pickle has the unknown opcode {opcode:#04x}"))),
        }
        // These take memory although they make no node, so they count towards the limit too.
        if matches!(opcode, op::GET | op::BINGET | op::LONG_BINGET | op::DUP | op::MARK) {
            cursor.count_pickled()?;
        }
        // Python saves an object in the memo at most once, which bounds the memo's memory.
        if self.memo.len() > self.nodes.len() {
            return Err(malformed());
        }
        Ok(())
    }
}
