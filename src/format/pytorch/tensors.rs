//! Finds the tensors in a checkpoint's pickle.
//!
//! PyTorch pickles a tensor as a call to one of its `_rebuild_*` functions, with a storage, an offset, a shape and
//! strides as the arguments. This module walks the containers in the pickle and reads those arguments.

use std::collections::HashMap;

use super::pickle::{Call, Id, Node, Pickle};
use crate::Dtype;
use crate::format::limits::{MAX_HEADER, MAX_RANK, PICKLED, TENSORS};
use crate::format::tensor_info::checked_info;
use crate::format::view::Axis;
use crate::format::{Parsed, Stop, TensorInfo, View};

/// How deep containers may be nested, and how many wrappers a tensor may have.
const MAX_NESTING: usize = 64;
/// The name of a tensor that was saved on its own.
const UNNAMED: &str = "tensor";

/// Each dtype, with its name in PyTorch, and that of its storage class without the word `Storage`, or `-` if it has
/// none.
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
    /// The name under which the file has its bytes.
    pub key: &'a str,
    /// Its class, such as `FloatStorage`.
    class: &'a str,
    /// The number of its elements, which have the dtype of its class.
    count: u64,
    /// The element at which the reference starts. It is zero except in old files, which have views of storages.
    start: u64,
}

impl<'a> Storage<'a> {
    /// The storage that the node `id` refers to, if it is such a reference.
    fn read(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        let Node::Persistent(id) = pickle.node(id) else { return None };
        let &[tag, class, key, _device, count, ref rest @ ..] = pickle.list(*id)? else { return None };
        let start = match rest.first().and_then(|view| pickle.list(*view)) {
            Some(view) => pickle.number(*view.get(1)?)?,
            None => 0,
        };
        let (_module, class) = pickle.global(class)?;
        let key = pickle.text(key)?;
        (pickle.text(tag)? == "storage").then_some(Self { key, class, count: pickle.number(count)?, start })
    }

    fn dtype(&self) -> Option<Dtype> {
        match self.class.strip_suffix("Storage")? {
            "Untyped" => Some(Dtype::U8),
            wanted => DTYPES.iter().find(|(_, _, class)| *class == wanted).map(|(dtype, ..)| *dtype),
        }
    }

    /// Its size in bytes, if its class is known.
    pub fn size(&self) -> Option<u64> {
        self.count.checked_mul(self.dtype()?.block().1)
    }
}

/// Every storage that the pickle refers to, by key.
pub(super) fn storages<'a>(pickle: &Pickle<'a>) -> HashMap<&'a str, Storage<'a>> {
    let found = (0..pickle.nodes.len() as Id).filter_map(|id| Storage::read(pickle, id));
    found.map(|storage| (storage.key, storage)).collect()
}

/// Whether the node `id` is a NumPy array.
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

/// Counts the NumPy arrays that are values of dictionaries, as weights would be. That leaves out the state of
/// NumPy's random generator, which many checkpoints have, since that is in a tuple.
pub(super) fn count_named_arrays(pickle: &Pickle<'_>) -> usize {
    let entries = pickle.nodes.iter().flat_map(|node| match node {
        Node::Dict(entries) => entries.as_chunks().0,
        Node::Call(call) => call.entries.as_chunks().0,
        _ => &[],
    });
    entries.filter(|[_, value]| is_array(pickle, *value)).count()
}

/// A tensor in the pickle. Its view has not yet been checked against the size of its storage.
pub(super) struct FoundTensor<'a> {
    pub info: TensorInfo,
    pub view: View,
    pub storage_key: &'a str,
}

/// The tensors in dictionaries, lists and tuples. Each is named by the keys and positions that lead to it, joined by
/// dots.
pub(super) fn find<'a>(pickle: &Pickle<'a>) -> Parsed<Vec<FoundTensor<'a>>> {
    let mut walk =
        Walk { pickle, path: Vec::new(), containers: Vec::new(), visits: 0, name_bytes: 0, found: Vec::new() };
    walk.visit(pickle.root)?;
    Ok(walk.found)
}

/// A depth-first walk over the containers in a pickle.
///
/// Containers can be shared, so a small file can have an enormous number of paths through them. The walk therefore
/// counts its work and the bytes of the names that it makes, and refuses the file at a limit.
struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    /// The steps from the root to the current node.
    path: Vec<Step>,
    /// The containers on that path, by which a cycle is noticed.
    containers: Vec<Id>,
    visits: u64,
    name_bytes: u64,
    found: Vec<FoundTensor<'a>>,
}

/// The way from a container to one of its children.
#[derive(Clone, Copy)]
enum Step {
    Key(Id),
    Position(usize),
}

/// The values among `entries`, which are keys and values, each with the step to it.
fn values_by_key(entries: &[Id]) -> Vec<(Step, Id)> {
    let (pairs, _) = entries.as_chunks();
    pairs.iter().map(|[key, value]| (Step::Key(*key), *value)).collect()
}

impl<'a> Walk<'_, 'a> {
    fn visit(&mut self, id: Id) -> Parsed<()> {
        let pickle = self.pickle;
        self.visits = PICKLED.check(self.visits + 1)?;
        if self.containers.contains(&id) {
            return Ok(());
        }
        if self.containers.len() > MAX_NESTING {
            return Err(Stop::too_large("containers nested", MAX_NESTING));
        }
        let children = match pickle.node(id) {
            Node::List(items) => items.iter().enumerate().map(|(at, item)| (Step::Position(at), *item)).collect(),
            Node::Dict(entries) => values_by_key(entries),
            Node::Call(call) => match pickle.global(call.callee) {
                Some((module, function)) if module.starts_with("torch") && function.starts_with("_rebuild_") => {
                    return self.add_tensor(function, call.arguments);
                }
                _ => values_by_key(&[self.initial_entries(call), call.entries.clone()].concat()),
            },
            _ => return Ok(()),
        };
        self.containers.push(id);
        for (step, child) in children {
            self.path.push(step);
            self.visit(child)?;
            self.path.pop();
        }
        self.containers.pop();
        Ok(())
    }

    /// The keys and values that `call` passes to `OrderedDict`. Python 2 pickles them so, as a list of pairs.
    fn initial_entries(&mut self, call: &Call) -> Vec<Id> {
        let pickle = self.pickle;
        if pickle.global(call.callee) != Some(("collections", "OrderedDict")) {
            return Vec::new();
        }
        let pairs = pickle.list(call.arguments).and_then(|arguments| pickle.list(*arguments.first()?));
        let pairs = pairs.unwrap_or_default();
        self.visits += pairs.len() as u64;
        pairs.iter().filter_map(|pair| pickle.list(*pair).filter(|pair| pair.len() == 2)).flatten().copied().collect()
    }

    /// The name of the current node. `None` if a key on the way to it cannot be written as text, as a tuple cannot.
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
            self.name_bytes += part.len() as u64 + 1;
            if self.name_bytes > MAX_HEADER {
                return Err(Stop::too_large("tensor names", format_args!("{MAX_HEADER} bytes")));
            }
            parts.push(part);
        }
        Ok(Some(if parts.is_empty() { UNNAMED.into() } else { parts.join(".") }))
    }

    /// Adds the tensor that a call of `function` would rebuild, under the current name. A parameter or a subclass is a
    /// call that wraps another, and is unwrapped.
    fn add_tensor(&mut self, mut function: &'a str, mut arguments: Id) -> Parsed<()> {
        let pickle = self.pickle;
        let Some(name) = self.name()? else { return Ok(()) };
        for _ in 0..MAX_NESTING {
            let list = pickle.list(arguments).ok_or_else(|| malformed(&name))?;
            let (inner_callee, inner_arguments) = match (function, list) {
                ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", _) => {
                    let has_dtype = function == "_rebuild_tensor_v3";
                    let arguments = TensorArguments::read(pickle, list, has_dtype).ok_or_else(|| malformed(&name))?;
                    let tensor = arguments.into_tensor(&name)?;
                    self.visits += tensor.info.shape.len() as u64;
                    self.found.push(tensor);
                    TENSORS.check(self.found.len() as u64)?;
                    return Ok(());
                }
                ("_rebuild_from_type" | "_rebuild_from_type_v2", [callee, _class, arguments, ..]) => {
                    (*callee, *arguments)
                }
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", [inner, ..]) => match pickle.node(*inner) {
                    Node::Call(call) => (call.callee, call.arguments),
                    _ => return Err(malformed(&name)),
                },
                _ => return Err(unsupported(&name, format_args!("is not a plain dense tensor (`{function}`)"))),
            };
            (_, function) = pickle.global(inner_callee).ok_or_else(|| malformed(&name))?;
            arguments = inner_arguments;
        }
        Err(malformed(&name))
    }
}

fn malformed(tensor: &str) -> Stop {
    Stop::invalid(format_args!("tensor `{tensor}` is malformed"))
}

fn unsupported(tensor: &str, what: std::fmt::Arguments<'_>) -> Stop {
    Stop::unsupported(format!("has a tensor `{tensor}` that {what}"), "convert it in PyTorch, and save it again")
}

/// The arguments of a `_rebuild_tensor` function. The offset and the strides count elements.
struct TensorArguments<'a> {
    storage: Storage<'a>,
    offset: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
    /// PyTorch's name of the dtype, if it is given apart from the storage's class.
    dtype_name: Option<&'a str>,
    /// Whether the tensor is the negative of what is stored.
    is_negated: bool,
    /// Whether the tensor is the complex conjugate of what is stored.
    is_conjugated: bool,
}

impl<'a> TensorArguments<'a> {
    /// `None` if `arguments` are not what such a function takes. `has_dtype` is for version 3 of the function, which
    /// takes the dtype before the metadata.
    fn read(pickle: &Pickle<'a>, arguments: &[Id], has_dtype: bool) -> Option<Self> {
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        // One more than the limit is enough to refuse the tensor.
        let numbers = |id: Id| -> Option<Vec<u64>> {
            pickle.list(id)?.iter().take(MAX_RANK + 1).map(|id| pickle.number(*id)).collect()
        };
        let dtype_name = if has_dtype { Some(pickle.global(*arguments.get(6)?)?.1) } else { None };
        let metadata = arguments.get(if has_dtype { 7 } else { 6 });
        let is_set = |key| matches!(metadata.and_then(|id| pickle.lookup(*id, key)), Some(Node::Bool(true)));
        Some(Self {
            storage: Storage::read(pickle, storage)?,
            offset: pickle.number(offset)?,
            shape: numbers(shape)?,
            strides: numbers(strides)?,
            dtype_name,
            is_negated: is_set("neg"),
            is_conjugated: is_set("conj"),
        })
    }

    fn dtype(&self, tensor: &str) -> Parsed<Dtype> {
        let dtype = match self.dtype_name {
            Some(wanted) => DTYPES.iter().find(|(_, name, _)| *name == wanted).map(|(dtype, ..)| *dtype),
            None => self.storage.dtype(),
        };
        // One of PyTorch's F4 elements is two of ours, which a scalar has no dimension to hold.
        let dtype = dtype.filter(|dtype| *dtype != Dtype::F4 || !self.shape.is_empty());
        dtype.ok_or_else(|| Stop::unknown_dtype(tensor, self.dtype_name.unwrap_or(self.storage.class)))
    }

    /// The sign bits to flip in each stored element, in order to negate or conjugate it.
    fn bits_to_flip(&self, tensor: &str, dtype: Dtype) -> Parsed<u64> {
        match dtype {
            Dtype::C64 => {
                let real_sign = u64::from(self.is_negated) << 31;
                let imaginary_sign = u64::from(self.is_negated != self.is_conjugated) << 63;
                Ok(real_sign | imaginary_sign)
            }
            _ if !self.is_negated => Ok(0),
            Dtype::F16 | Dtype::Bf16 => Ok(1 << 15),
            Dtype::F32 => Ok(1 << 31),
            Dtype::F64 => Ok(1 << 63),
            _ => Err(unsupported(tensor, format_args!("is a negated view of {dtype}"))),
        }
    }

    fn into_tensor(self, name: &str) -> Parsed<FoundTensor<'a>> {
        let dtype = self.dtype(name)?;
        let flip = self.bits_to_flip(name, dtype)?;
        let Self { storage, offset, mut shape, strides, .. } = self;
        let (block_elements, width) = dtype.block();
        // A number that saturates here is past the end of any storage, or belongs to a dimension that takes no step.
        let axes = shape.iter().zip(&strides).map(|(&len, stride)| Axis { len, stride: stride.saturating_mul(width) });
        let offset = offset.saturating_add(storage.start).saturating_mul(width);
        let view = View { offset, axes: axes.collect(), width, flip };
        // PyTorch counts a block of a packed dtype as one element.
        if let Some(last) = shape.last_mut() {
            *last = last.saturating_mul(block_elements);
        }
        let info = checked_info(name.into(), dtype, shape)?;
        if strides.len() != info.shape.len() {
            return Err(malformed(name));
        }
        Ok(FoundTensor { info, view, storage_key: storage.key })
    }
}
