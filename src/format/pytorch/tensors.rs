//! Finds the tensors in a checkpoint's pickle, by the names of PyTorch's functions that would rebuild them.

use std::collections::HashMap;

use super::pickle::{Call, Id, Node, Pickle};
use crate::format::limits::{PICKLED, TENSORS};
use crate::format::view::Axis;
use crate::format::{MAX_HEADER, MAX_RANK, Parsed, Stop, View, describe};
use crate::{Dtype, TensorInfo};

const MAX_NESTING: usize = 64;
/// The name of a tensor that was saved on its own.
const UNNAMED: &str = "tensor";

/// Each dtype, with its name in PyTorch, and that of its storage class if it has one.
#[rustfmt::skip]
const DTYPES: [(Dtype, &str, &str); 20] = [
    (Dtype::Bool, "bool", "Bool"), (Dtype::U8, "uint8", "Byte"), (Dtype::I8, "int8", "Char"),
    (Dtype::I16, "int16", "Short"), (Dtype::I32, "int32", "Int"), (Dtype::I64, "int64", "Long"),
    (Dtype::F16, "float16", "Half"), (Dtype::Bf16, "bfloat16", "BFloat16"), (Dtype::F32, "float32", "Float"),
    (Dtype::F64, "float64", "Double"), (Dtype::C64, "complex64", "ComplexFloat"),
    (Dtype::U16, "uint16", "-"), (Dtype::U32, "uint32", "-"), (Dtype::U64, "uint64", "-"),
    (Dtype::F8E4M3, "float8_e4m3fn", "-"), (Dtype::F8E4M3Fnuz, "float8_e4m3fnuz", "-"),
    (Dtype::F8E5M2, "float8_e5m2", "-"), (Dtype::F8E5M2Fnuz, "float8_e5m2fnuz", "-"),
    (Dtype::F8E8M0, "float8_e8m0fnu", "-"), (Dtype::F4, "float4_e2m1fn_x2", "-"),
];

/// A storage, as the pickle refers to it.
pub(super) struct Storage<'a> {
    pub key: &'a str,
    class: &'a str,
    /// Of the elements of its class.
    count: u64,
    /// Old files have views of storages: where this one starts, in elements.
    skip: u64,
}

impl<'a> Storage<'a> {
    fn read(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        let Node::Persistent(id) = pickle.node(id) else { return None };
        let &[tag, class, key, _device, count, ref rest @ ..] = pickle.list(*id)? else { return None };
        let skip = match rest.first().and_then(|view| pickle.list(*view)) {
            Some(view) => pickle.number(*view.get(1)?)?,
            None => 0,
        };
        let (class, key) = (pickle.global(class)?.1, pickle.text(key)?);
        (pickle.text(tag)? == "storage").then_some(Self { key, class, count: pickle.number(count)?, skip })
    }

    fn dtype(&self) -> Option<Dtype> {
        let class = self.class.strip_suffix("Storage")?;
        DTYPES.iter().find(|row| row.2 == class).map(|row| row.0).or((class == "Untyped").then_some(Dtype::U8))
    }

    /// In bytes, if its class is known.
    pub fn size(&self) -> Option<u64> {
        self.count.checked_mul(self.dtype()?.block().1)
    }
}

/// Every storage that the pickle refers to, by key.
pub(super) fn storages<'a>(pickle: &Pickle<'a>) -> HashMap<&'a str, Storage<'a>> {
    let found = (0..pickle.nodes.len() as Id).filter_map(|id| Storage::read(pickle, id));
    found.map(|storage| (storage.key, storage)).collect()
}

fn is_array(pickle: &Pickle<'_>, id: Id) -> bool {
    let Node::Call(call) = pickle.node(id) else { return false };
    pickle.global(call.callee).is_some_and(|(module, name)| {
        module.starts_with("numpy") && (name.ends_with("reconstruct") || name == "_frombuffer")
    })
}

/// Whether there is a NumPy array anywhere in the pickle.
pub(super) fn has_arrays(pickle: &Pickle<'_>) -> bool {
    (0..pickle.nodes.len() as Id).any(|id| is_array(pickle, id))
}

/// Counts the NumPy arrays that are values of dictionaries, as weights would be. A generator's state is in a tuple.
pub(super) fn count_named_arrays(pickle: &Pickle<'_>) -> usize {
    let entries = pickle.nodes.iter().flat_map(|node| match node {
        Node::Dict(entries) => entries.as_chunks().0,
        Node::Call(call) => call.entries.as_chunks().0,
        _ => &[],
    });
    entries.filter(|[_, value]| is_array(pickle, *value)).count()
}

pub(super) struct Found<'a> {
    pub info: TensorInfo,
    pub view: View,
    pub storage: &'a str,
}

/// The tensors in dictionaries, lists and tuples, each named by the way to it.
pub(super) fn find<'a>(pickle: &Pickle<'a>) -> Parsed<Vec<Found<'a>>> {
    let mut walk = Walk { pickle, path: Vec::new(), inside: Vec::new(), visits: 0, text: 0, found: Vec::new() };
    walk.visit(pickle.root).map(|()| walk.found)
}

struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    path: Vec<Step>,
    /// The containers on the path.
    inside: Vec<Id>,
    /// Shared containers can be reached in more ways than the file has bytes, so visits and names' bytes are counted.
    visits: u64,
    text: u64,
    found: Vec<Found<'a>>,
}

#[derive(Clone, Copy)]
enum Step {
    Key(Id),
    Position(usize),
}

impl<'a> Walk<'_, 'a> {
    fn visit(&mut self, id: Id) -> Parsed<()> {
        let pickle = self.pickle;
        self.visits = PICKLED.check(self.visits + 1)?;
        if self.inside.contains(&id) {
            return Ok(());
        }
        if self.inside.len() > MAX_NESTING {
            return Err(Stop::too_large("containers nested", MAX_NESTING));
        }
        let keyed =
            |entries: &'_ [Id]| entries.as_chunks().0.iter().map(|[key, value]| (Step::Key(*key), *value)).collect();
        let children: Vec<_> = match pickle.node(id) {
            Node::List(items) => items.iter().enumerate().map(|(at, item)| (Step::Position(at), *item)).collect(),
            Node::Dict(entries) => keyed(entries),
            Node::Call(call) => match pickle.global(call.callee) {
                Some((module, name)) if module.starts_with("torch") && name.starts_with("_rebuild_") => {
                    return self.add(name, call.arguments);
                }
                _ => keyed(&[self.initial_entries(call), call.entries.clone()].concat()),
            },
            _ => return Ok(()),
        };
        self.inside.push(id);
        for (step, child) in children {
            self.path.push(step);
            self.visit(child)?;
            self.path.pop();
        }
        self.inside.pop();
        Ok(())
    }

    /// Python 2 gives an `OrderedDict` its entries as a list of pairs.
    fn initial_entries(&mut self, call: &Call) -> Vec<Id> {
        let pickle = self.pickle;
        let arguments =
            pickle.list(call.arguments).filter(|_| pickle.global(call.callee) == Some(("collections", "OrderedDict")));
        let pairs = arguments.and_then(|arguments| pickle.list(*arguments.first()?)).unwrap_or_default();
        self.visits += pairs.len() as u64;
        pairs.iter().filter_map(|pair| pickle.list(*pair).filter(|pair| pair.len() == 2)).flatten().copied().collect()
    }

    /// `None` under a key that has no spelling.
    fn name(&mut self) -> Parsed<Option<String>> {
        let mut parts = Vec::new();
        for step in &self.path {
            let part = match *step {
                Step::Position(at) => at.to_string(),
                Step::Key(key) => match self.pickle.node(key) {
                    Node::Text(text) => String::from_utf8_lossy(text).into(),
                    Node::Int(number) => number.to_string(),
                    Node::Float(number) => format!("{number:?}"),
                    Node::Bool(truth) => if *truth { "True" } else { "False" }.into(),
                    Node::None => "None".into(),
                    Node::Global(_, name) => String::from_utf8_lossy(name).into(),
                    _ => return Ok(None),
                },
            };
            self.text += part.len() as u64 + 1;
            if self.text > MAX_HEADER {
                return Err(Stop::too_large("tensor names", format_args!("{MAX_HEADER} bytes")));
            }
            parts.push(part);
        }
        Ok(Some(if parts.is_empty() { UNNAMED.into() } else { parts.join(".") }))
    }

    fn add(&mut self, mut function: &'a str, mut arguments: Id) -> Parsed<()> {
        let (pickle, Some(name)) = (self.pickle, self.name()?) else { return Ok(()) };
        let malformed = || Stop::invalid(format_args!("tensor `{name}` is malformed"));
        for _ in 0..MAX_NESTING {
            let callee;
            (callee, arguments) = match (function, pickle.list(arguments).ok_or_else(malformed)?) {
                ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", arguments) => {
                    let found = tensor(pickle, &name, function.ends_with('3'), arguments)?.ok_or_else(malformed)?;
                    self.visits += found.info.shape.len() as u64;
                    self.found.push(found);
                    TENSORS.check(self.found.len() as u64)?;
                    return Ok(());
                }
                ("_rebuild_from_type" | "_rebuild_from_type_v2", [callee, _class, arguments, ..]) => {
                    (*callee, *arguments)
                }
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", [inner, ..]) => match pickle.node(*inner) {
                    Node::Call(call) => (call.callee, call.arguments),
                    _ => break,
                },
                _ => return Err(beyond(&name, format_args!("is not a plain dense tensor (`{function}`)"))),
            };
            function = pickle.global(callee).ok_or_else(malformed)?.1;
        }
        Err(malformed())
    }
}

fn beyond(tensor: &str, what: std::fmt::Arguments<'_>) -> Stop {
    Stop::unsupported(format!("has a tensor `{tensor}` that {what}"), "convert it in PyTorch, and save it again")
}

/// `None` if the arguments are not what the function takes.
fn tensor<'a>(pickle: &Pickle<'a>, name: &str, has_dtype: bool, arguments: &[Id]) -> Parsed<Option<Found<'a>>> {
    let numbers =
        |id: Id| pickle.list(id)?.iter().take(MAX_RANK + 1).map(|id| pickle.number(*id)).collect::<Option<Vec<_>>>();
    let read = || {
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        let dtype = if has_dtype { Some(pickle.global(*arguments.get(6)?)?.1) } else { None };
        Some((Storage::read(pickle, storage)?, dtype, pickle.number(offset)?, numbers(shape)?, numbers(strides)?))
    };
    let Some((storage, dtype_name, offset, mut shape, strides)) = read() else { return Ok(None) };
    let named = |name: &str| DTYPES.iter().find(|row| row.1 == name).map(|row| row.0);
    let dtype = dtype_name.map_or(storage.dtype(), named).filter(|dtype| *dtype != Dtype::F4 || !shape.is_empty());
    let dtype = dtype.ok_or_else(|| Stop::unknown_dtype(name, dtype_name.unwrap_or(storage.class)))?;

    let marks = arguments.get(if has_dtype { 7 } else { 6 });
    let is_marked = |mark| matches!(marks.and_then(|marks| pickle.lookup(*marks, mark)), Some(Node::Bool(true)));
    let (block, width) = dtype.block();
    let sign = 1 << (8 * width - 1);
    let flip = match (dtype, is_marked("neg"), is_marked("conj")) {
        (Dtype::C64, negated, conjugated) => u64::from(negated) << 31 | u64::from(negated != conjugated) << 63,
        (_, false, _) => 0,
        (Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64, true, _) => sign,
        _ => return Err(beyond(name, format_args!("is a negated view of {dtype}"))),
    };
    // What overflows is then past the end of any storage, or belongs to a dimension that never takes a step.
    let axes = shape.iter().zip(&strides).map(|(&len, stride)| Axis { len, stride: stride.saturating_mul(width) });
    let offset = offset.saturating_add(storage.skip).saturating_mul(width);
    let view = View { offset, axes: axes.collect(), width, flip };
    shape.last_mut().into_iter().for_each(|last| *last = last.saturating_mul(block));
    let info = describe(name.into(), dtype, shape)?;
    Ok((strides.len() == info.shape.len()).then_some(Found { info, view, storage: storage.key }))
}
