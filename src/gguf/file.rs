//! Reads a GGUF file. The file is memory-mapped, and ggml parses its header.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use llama_cpp_sys_2 as sys;
use memmap2::Mmap;

use super::ffi::{GgufContext, capture_first_error, copy_c_string};
use super::{Weight, WeightType};
use crate::trace::Token;

/// A metadata value.
#[derive(Clone, Debug, PartialEq)]
pub enum MetadataValue {
    Int(i64),
    Float(f32),
    Bool(bool),
    String(String),
    StringArray(Vec<String>),
    IntArray(Vec<i32>),
    /// A value of an unsupported type.
    Other,
}

impl MetadataValue {
    /// Formats the value for an error message. An array is given by its type and length.
    pub(crate) fn describe_value(&self) -> String {
        match self {
            Self::Int(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Bool(value) => value.to_string(),
            Self::String(text) => format!("{text:?}"),
            Self::StringArray(texts) => format!("an array of {} strings", texts.len()),
            Self::IntArray(values) => format!("an array of {} integers", values.len()),
            Self::Other => "a value of an unsupported type".into(),
        }
    }
}

/// An open model file.
pub struct Gguf {
    path: PathBuf,
    /// The name in error messages: `path`, unless that is a temporary file.
    pub(crate) display_name: String,
    /// One mapping per file of a split model.
    files: Vec<Arc<Mmap>>,
    pub(super) context: GgufContext,
    weights: BTreeMap<Arc<str>, Weight>,
    hash: OnceLock<String>,
    token_types: OnceLock<Vec<i32>>,
}

/// Lists the file names of a split model in order, given one such as `m-00002-of-00003.gguf`. Returns only `name` if it
/// does not have that form.
pub(crate) fn list_split_names(name: &str) -> Vec<String> {
    let Some((stem, file_count)) = parse_split_name(name) else { return vec![name.into()] };
    (1..=file_count).map(|number| format!("{stem}-{number:05}-of-{file_count:05}.gguf")).collect()
}

/// Returns the stem and the file count of `STEM-NNNNN-of-NNNNN.gguf`.
fn parse_split_name(name: &str) -> Option<(&str, u16)> {
    let (prefix, count_text) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number_text) = prefix.rsplit_once('-')?;
    let file_count = count_text.parse().ok()?;
    (number_text.len() == 5 && count_text.len() == 5 && file_count > 0).then_some((stem, file_count))
}

impl Gguf {
    /// Opens a model. For a split model, `path` may be any of its files.
    pub fn open(path: &Path) -> Result<Self> {
        let read_file =
            |path: &Path| Self::read_file(path).with_context(|| format!("cannot open the model {}", path.display()));
        let named_file = read_file(path)?;
        let Some(MetadataValue::Int(file_count @ 2..)) = named_file.get_metadata("split.count") else {
            return Ok(named_file);
        };
        let names = path.to_str().map(list_split_names).unwrap_or_default();
        ensure!(
            names.len() as i64 == file_count,
            "{} is one of {file_count} files of a split model; expected a name like m-00001-of-{file_count:05}.gguf",
            path.display()
        );
        let mut model = read_file(names[0].as_ref())?;
        for name in &names[1..] {
            let split = read_file(name.as_ref())?;
            model.files.extend(split.files);
            model.weights.extend(split.weights);
        }
        Ok(model)
    }

    fn read_file(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        ensure!(file.metadata()?.is_file(), "not a regular file");
        // SAFETY: this program never modifies a model file in place.
        let file = Arc::new(unsafe { Mmap::map(&file) }?);
        ensure!(file.starts_with(b"GGUF"), "not a GGUF file");
        let parameters = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: ggml reads within the given length, and keeps no pointer to the buffer.
        let (pointer, logged_error) =
            capture_first_error(|| unsafe { sys::gguf_init_from_buffer(file.as_ptr().cast(), file.len(), parameters) });
        let context = GgufContext(
            NonNull::new(pointer).with_context(|| format!("the file is truncated or corrupt: {logged_error}"))?,
        );
        let mut weights = BTreeMap::new();
        let mut expected_size = 0;
        // SAFETY: the context is valid, and each index is below the tensor count.
        unsafe {
            let data_offset = sys::gguf_get_data_offset(pointer);
            for index in 0..sys::gguf_get_n_tensors(pointer) {
                let shape = *sys::gguf_get_tensor_ne(pointer, index).cast::<[i64; 4]>();
                let weight = Weight {
                    name: copy_c_string(sys::gguf_get_tensor_name(pointer, index)).into(),
                    weight_type: WeightType(sys::gguf_get_tensor_type(pointer, index)),
                    row_count: shape[1..].iter().product::<i64>() as usize,
                    width: shape[0] as usize,
                    slice_start: 0,
                    file: file.clone(),
                    file_offset: data_offset.saturating_add(sys::gguf_get_tensor_offset(pointer, index)),
                };
                let end_offset = weight.file_offset.saturating_add(sys::gguf_get_tensor_size(pointer, index));
                expected_size = end_offset.max(expected_size);
                weights.insert(weight.name.clone(), weight);
            }
        }
        ensure!(
            expected_size <= file.len(),
            "the file is truncated: expected {expected_size} bytes, found {}; download it again",
            file.len()
        );
        Ok(Self {
            path: path.to_owned(),
            display_name: path.display().to_string(),
            files: vec![file],
            context,
            weights,
            hash: OnceLock::new(),
            token_types: OnceLock::new(),
        })
    }

    pub fn get_path(&self) -> &Path {
        &self.path
    }

    /// Returns a hash of the contents of all the model's files, as `SCHEME:HEX`.
    pub fn get_hash(&self) -> &str {
        self.hash.get_or_init(|| {
            let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
            for file in &self.files {
                hasher.update(file);
            }
            format!("xxh3:{:016x}", hasher.digest())
        })
    }

    pub fn get_weight(&self, name: &str) -> Option<&Weight> {
        self.weights.get(name)
    }

    pub fn iter_weights(&self) -> impl Iterator<Item = &Weight> {
        self.weights.values()
    }

    /// Lists the types of the matrices, excluding norm weights and biases.
    pub fn list_weight_types(&self) -> BTreeSet<WeightType> {
        self.iter_weights().filter(|weight| weight.row_count > 1).map(|weight| weight.weight_type).collect()
    }

    /// Returns the embedding table, which has one row per token.
    pub fn get_embedding_table(&self) -> Result<&Weight> {
        let table = self.get_weight("token_embd.weight").filter(|table| table.row_count > 0 && table.width > 0);
        table.with_context(|| format!("{} is not a language model: it has no token_embd.weight", self.display_name))
    }

    pub fn get_architecture(&self) -> String {
        self.get_string("general.architecture").unwrap_or_default()
    }

    /// Returns the non-negative integer `{architecture}.{key}`, such as `llama.block_count` for `block_count`.
    pub fn get_count(&self, key: &str) -> Option<usize> {
        match self.get_metadata(&format!("{}.{key}", self.get_architecture()))? {
            MetadataValue::Int(count) => count.try_into().ok(),
            _ => None,
        }
    }

    pub fn has_tokenizer(&self) -> bool {
        self.get_string("tokenizer.ggml.model").is_some_and(|model| model != "none" && model != "no_vocab")
    }

    /// Returns the `llama_token_type` of each token.
    fn get_token_types(&self) -> &[i32] {
        self.token_types.get_or_init(|| match self.get_metadata("tokenizer.ggml.token_type") {
            Some(MetadataValue::IntArray(token_types)) => token_types,
            _ => Vec::new(),
        })
    }

    /// Lists the tokens that only pad the vocabulary, in ascending order.
    pub fn list_unused_tokens(&self) -> Vec<Token> {
        (0..)
            .zip(self.get_token_types())
            .filter(|(_, token_type)| **token_type == sys::LLAMA_TOKEN_TYPE_UNUSED as i32)
            .map(|(token, _)| token)
            .collect()
    }

    pub fn is_control_token(&self, token: Token) -> bool {
        self.get_token_types().get(token as usize) == Some(&(sys::LLAMA_TOKEN_TYPE_CONTROL as i32))
    }

    pub fn list_keys(&self) -> Vec<String> {
        let context = self.context.as_ptr();
        // SAFETY: the context is valid, and each index is below the key count.
        unsafe {
            (0..sys::gguf_get_n_kv(context)).map(|index| copy_c_string(sys::gguf_get_key(context, index))).collect()
        }
    }

    pub fn get_string(&self, key: &str) -> Option<String> {
        match self.get_metadata(key)? {
            MetadataValue::String(text) => Some(text),
            _ => None,
        }
    }

    pub fn get_metadata(&self, key: &str) -> Option<MetadataValue> {
        let context = self.context.as_ptr();
        let key = CString::new(key).ok()?;
        // SAFETY: the context is valid, and each getter matches the value's type. ggml aborts on a mismatch.
        unsafe {
            let key_id = sys::gguf_find_key(context, key.as_ptr());
            if key_id < 0 {
                return None;
            }
            Some(match sys::gguf_get_kv_type(context, key_id) {
                sys::GGUF_TYPE_UINT16 => MetadataValue::Int(sys::gguf_get_val_u16(context, key_id).into()),
                sys::GGUF_TYPE_UINT32 => MetadataValue::Int(sys::gguf_get_val_u32(context, key_id).into()),
                sys::GGUF_TYPE_INT32 => MetadataValue::Int(sys::gguf_get_val_i32(context, key_id).into()),
                sys::GGUF_TYPE_FLOAT32 => MetadataValue::Float(sys::gguf_get_val_f32(context, key_id)),
                sys::GGUF_TYPE_BOOL => MetadataValue::Bool(sys::gguf_get_val_bool(context, key_id)),
                sys::GGUF_TYPE_STRING => MetadataValue::String(copy_c_string(sys::gguf_get_val_str(context, key_id))),
                sys::GGUF_TYPE_ARRAY if sys::gguf_get_arr_type(context, key_id) == sys::GGUF_TYPE_STRING => {
                    let indices = 0..sys::gguf_get_arr_n(context, key_id);
                    MetadataValue::StringArray(
                        indices.map(|index| copy_c_string(sys::gguf_get_arr_str(context, key_id, index))).collect(),
                    )
                }
                sys::GGUF_TYPE_ARRAY if sys::gguf_get_arr_type(context, key_id) == sys::GGUF_TYPE_INT32 => {
                    let data = sys::gguf_get_arr_data(context, key_id).cast::<i32>();
                    let indices = 0..sys::gguf_get_arr_n(context, key_id);
                    MetadataValue::IntArray(indices.map(|index| data.add(index).read_unaligned()).collect())
                }
                _ => MetadataValue::Other,
            })
        }
    }
}
