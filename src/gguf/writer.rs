//! Writes a GGUF file, one tensor at a time.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::ptr::NonNull;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use llama_cpp_sys_2 as sys;
use rayon::prelude::*;

use super::ffi::GgufContext;
use super::{Gguf, MetadataValue, QuantizationMix, WeightType};
use crate::system::progress;
use crate::system::temporary::replace_file;

/// The maximum number of rows that are in memory at once.
const MAX_BUFFERED_ROW_COUNT: usize = 4096;

/// How a model's matrices are stored. Norms and biases are always F32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightStorage {
    Uniform(WeightType),
    Mix(QuantizationMix),
}

impl FromStr for WeightStorage {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        name.parse().map(Self::Mix).or_else(|_| name.parse().map(Self::Uniform))
    }
}

/// Returns the values of the row with a given index.
type RowGenerator<'a> = Box<dyn Fn(usize) -> Vec<f32> + Sync + 'a>;

struct PendingTensor<'a> {
    name: String,
    /// The total over all matrices.
    row_count: usize,
    width: usize,
    /// The size of the third dimension.
    matrix_count: usize,
    generate_row: RowGenerator<'a>,
}

impl PendingTensor<'_> {
    /// Returns this tensor's type in a model whose matrices have `matrix_type`.
    fn select_type(&self, matrix_type: WeightType) -> WeightType {
        // llama.cpp's quantizer also keeps routers and position embeddings in F32.
        let is_always_f32 =
            ["ffn_gate_inp.weight", "position_embd.weight"].iter().any(|suffix| self.name.ends_with(suffix));
        if self.row_count == 1 || is_always_f32 { WeightType::F32 } else { matrix_type }
    }
}

/// Collects a model's metadata and tensors, and writes them as a GGUF file.
pub struct GgufWriter<'a> {
    context: GgufContext,
    tensors: Vec<PendingTensor<'a>>,
}

impl Default for GgufWriter<'_> {
    fn default() -> Self {
        // SAFETY: the function has no preconditions.
        let context = NonNull::new(unsafe { sys::gguf_init_empty() }).expect("ggml aborts if allocation fails");
        Self { context: GgufContext(context), tensors: Vec::new() }
    }
}

impl<'a> GgufWriter<'a> {
    /// Creates a writer with the metadata of `model` and no tensors.
    pub fn with_metadata_from(model: &Gguf) -> Self {
        let writer = Self::default();
        // SAFETY: both contexts are valid.
        unsafe { sys::gguf_set_kv(writer.context.as_ptr(), model.context.as_ptr()) };
        writer
    }

    pub fn set_metadata(&mut self, key: &str, value: MetadataValue) -> Result<()> {
        let context = self.context.as_ptr();
        let c_key = CString::new(key)?;
        let key_pointer = c_key.as_ptr();
        // SAFETY: ggml copies the key and the value, which outlive each call.
        unsafe {
            match value {
                MetadataValue::Int(value) => sys::gguf_set_val_u32(context, key_pointer, value.try_into()?),
                MetadataValue::Float(value) => sys::gguf_set_val_f32(context, key_pointer, value),
                MetadataValue::Bool(value) => sys::gguf_set_val_bool(context, key_pointer, value),
                MetadataValue::String(text) => {
                    sys::gguf_set_val_str(context, key_pointer, CString::new(text)?.as_ptr())
                }
                MetadataValue::IntArray(values) => sys::gguf_set_arr_data(
                    context,
                    key_pointer,
                    sys::GGUF_TYPE_INT32,
                    values.as_ptr().cast(),
                    values.len(),
                ),
                MetadataValue::StringArray(texts) => {
                    let texts = texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
                    let mut pointers: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
                    sys::gguf_set_arr_str(context, key_pointer, pointers.as_mut_ptr(), pointers.len());
                }
                MetadataValue::Other => bail!("cannot write metadata key {key}: its type is unsupported"),
            }
        }
        Ok(())
    }

    /// Marks this as file `file_index`, from 0, of a split model with `file_count` files and `tensor_count` tensors.
    pub fn set_split_metadata(&mut self, file_index: u16, file_count: u16, tensor_count: i32) {
        let context = self.context.as_ptr();
        // SAFETY: the context is valid, and ggml copies the keys.
        unsafe {
            sys::gguf_set_val_u16(context, c"split.no".as_ptr(), file_index);
            sys::gguf_set_val_u16(context, c"split.count".as_ptr(), file_count);
            sys::gguf_set_val_i32(context, c"split.tensors.count".as_ptr(), tensor_count);
        }
    }

    /// Adds a tensor. `generate_row` is called with each row index while the file is written.
    pub fn add_tensor(
        &mut self,
        name: &str,
        row_count: usize,
        width: usize,
        generate_row: impl Fn(usize) -> Vec<f32> + Sync + 'a,
    ) {
        let generate_row = Box::new(generate_row);
        self.tensors.push(PendingTensor { name: name.into(), row_count, width, matrix_count: 1, generate_row });
    }

    /// Reshapes the most recently added tensor to three dimensions, by dividing its rows among `matrix_count` matrices.
    pub(super) fn reshape_last_tensor(&mut self, matrix_count: usize) {
        if let Some(tensor) = self.tensors.last_mut() {
            tensor.matrix_count = matrix_count;
        }
    }

    /// Writes the model. An existing file at `path` is replaced only when the new one is complete.
    pub fn write_file(self, path: &Path, storage: WeightStorage) -> Result<()> {
        let write_model = |temporary_path: &Path| match storage {
            WeightStorage::Uniform(matrix_type) => self.write_contents(matrix_type, &mut File::create(temporary_path)?),
            WeightStorage::Mix(mix) => {
                let f16_path = temporary_path.with_extension("f16");
                self.write_contents(WeightType::F16, &mut File::create(&f16_path)?)?;
                let _spinner = progress::start_spinner("quantizing");
                mix.quantize_model(&f16_path, temporary_path)
            }
        };
        replace_file(path, write_model).with_context(|| format!("cannot write {}", path.display()))
    }

    fn write_contents(&self, matrix_type: WeightType, file: &mut impl Write) -> Result<()> {
        // SAFETY: the context is valid.
        let alignment = unsafe { sys::gguf_get_alignment(self.context.as_ptr()) };
        file.write_all(&self.serialize_header(matrix_type)?)?;
        let value_count = self.tensors.iter().map(|tensor| tensor.row_count * tensor.width).sum();
        let progress_bar = progress::start_bar("writing weights", value_count);
        for tensor in &self.tensors {
            let weight_type = tensor.select_type(matrix_type);
            let quantize_row = |row_index| weight_type.quantize_rows(&(tensor.generate_row)(row_index), tensor.width);
            for first_row in (0..tensor.row_count).step_by(MAX_BUFFERED_ROW_COUNT) {
                let row_indices = first_row..tensor.row_count.min(first_row + MAX_BUFFERED_ROW_COUNT);
                let rows: Vec<_> = row_indices.into_par_iter().map(quantize_row).collect();
                file.write_all(&rows.concat())?;
                progress_bar.inc((rows.len() * tensor.width) as u64);
            }
            let byte_count = weight_type.count_bytes(tensor.row_count * tensor.width);
            file.write_all(&vec![0; byte_count.next_multiple_of(alignment) - byte_count])?;
        }
        Ok(())
    }

    /// Adds the tensor descriptors to the context, and returns the bytes that precede the tensor data.
    fn serialize_header(&self, matrix_type: WeightType) -> Result<Vec<u8>> {
        let context = self.context.as_ptr();
        for tensor in &self.tensors {
            let PendingTensor { ref name, row_count, width, matrix_count, .. } = *tensor;
            let weight_type = tensor.select_type(matrix_type);
            let block_size = weight_type.get_block_size();
            ensure!(
                width.is_multiple_of(block_size),
                "{weight_type} stores blocks of {block_size} values, but the rows of {name} have {width}; choose \
                 another type, or a mix such as Q4_K_M"
            );
            // SAFETY: `ggml_tensor` is a C struct for which all zeros is a valid value.
            let mut descriptor: sys::ggml_tensor = unsafe { std::mem::zeroed() };
            let max_name_length = descriptor.name.len() - 1;
            ensure!(name.len() <= max_name_length, "the tensor name {name} is longer than {max_name_length} bytes");
            for (character, byte) in descriptor.name.iter_mut().zip(name.bytes()) {
                *character = byte as c_char;
            }
            let matrix_row_count = row_count / matrix_count;
            descriptor.type_ = weight_type.0;
            descriptor.ne = [width as i64, matrix_row_count as i64, matrix_count as i64, 1];
            descriptor.nb = [block_size, width, matrix_row_count * width, row_count * width]
                .map(|value_count| weight_type.count_bytes(value_count));
            // SAFETY: the context is valid, and ggml copies the descriptor.
            unsafe { sys::gguf_add_tensor(context, &descriptor) };
        }
        // SAFETY: the context is valid, and the buffer has the size that ggml reports.
        unsafe {
            let mut header = vec![0u8; sys::gguf_get_meta_size(context)];
            sys::gguf_get_meta_data(context, header.as_mut_ptr().cast());
            Ok(header)
        }
    }
}
