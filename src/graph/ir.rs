//! The intermediate representation: a list of ops, which every engine runs and every fault rewrites.

use itertools::Itertools;

use super::OpClass;
use crate::gguf::Weight;
use crate::numerics::kernels::activation::Activation;
use crate::numerics::kernels::attention::Attention;
use crate::numerics::kernels::experts::{Experts, Route};
use crate::numerics::kernels::rope::Rope;
use crate::trace::{Checkpoint, CheckpointKind, Stage};

/// A node's index in [`Graph::nodes`], which is also its rank in graph order.
pub type NodeId = usize;

/// A model's forward pass.
#[derive(Clone, Debug)]
pub struct Graph {
    /// In topological order. The last node computes the logits.
    pub nodes: Vec<Node>,
}

/// An op, whose output has one row per token.
#[derive(Clone, Debug)]
pub struct Node {
    /// The name of the output in traces. It implies neither the node's order nor its class.
    pub checkpoint: Checkpoint,
    pub class: OpClass,
    pub op: Op,
    pub inputs: Vec<NodeId>,
    /// The number of values in an output row. For [`Op::Probs`], the number of values per key.
    pub width: usize,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// Each token's row of `weight`, times `scale`, plus its position's row of `positions`.
    Embed {
        weight: Weight,
        scale: f64,
        positions: Option<Weight>,
    },
    /// RMS norm, or LayerNorm if `is_centered`, over each group of `weight.width` values: the row, or one head.
    Norm {
        weight: Weight,
        bias: Option<Weight>,
        epsilon: f32,
        is_centered: bool,
    },
    /// `y = x Wᵀ + b`, followed by an optional soft cap: `cap × tanh(y / cap)`.
    Linear {
        weight: Weight,
        bias: Option<Weight>,
        cap: Option<f64>,
    },
    /// Turns expert scores into routing weights.
    Route(Route),
    /// Projects the first input by the experts that have a routing weight in the second.
    Experts(Experts),
    Rope(Rope),
    /// Appends its input to the KV cache. Its readers receive one row for every position so far.
    Cache,
    /// The attention weights of queries against cached keys. No op reads them, so they are computed only for a trace.
    Probs(Attention),
    /// Causal attention of queries to cached keys and values.
    Attention(Attention),
    /// The skip connection plus the branch.
    Add,
    /// A function of the first input, times the second input if there is one.
    Activation(Activation),
}

impl Op {
    /// A projection with no bias or soft cap.
    pub fn new_linear(weight: Weight) -> Self {
        Self::Linear { weight, bias: None, cap: None }
    }

    pub fn get_weight(&self) -> Option<&Weight> {
        match self {
            Self::Embed { weight, .. } | Self::Norm { weight, .. } => Some(weight),
            _ => self.get_matrix(),
        }
    }

    /// Returns the weight of a matmul.
    pub fn get_matrix(&self) -> Option<&Weight> {
        match self {
            Self::Linear { weight, .. } | Self::Experts(Experts { weight, .. }) => Some(weight),
            _ => None,
        }
    }

    pub fn get_bias(&self) -> Option<&Weight> {
        match self {
            Self::Linear { bias, .. } | Self::Norm { bias, .. } => bias.as_ref(),
            _ => None,
        }
    }
}

impl Graph {
    pub fn find_node(&self, checkpoint: Checkpoint) -> Option<NodeId> {
        self.nodes.iter().position(|node| node.checkpoint == checkpoint)
    }

    /// Returns the first node whose weight or bias is the tensor `weight_name`.
    pub fn find_weight_reader(&self, weight_name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| {
            [node.op.get_weight(), node.op.get_bias()].into_iter().flatten().any(|weight| &*weight.name == weight_name)
        })
    }

    pub fn get_kind(&self, node_id: NodeId) -> CheckpointKind {
        self.nodes[node_id].checkpoint.get_kind()
    }

    pub fn get_layer(&self, node_id: NodeId) -> Option<u32> {
        self.nodes[node_id].checkpoint.get_layer()
    }

    pub fn count_layers(&self) -> u32 {
        self.nodes.iter().rev().find_map(|node| node.checkpoint.get_layer()).map_or(0, |last_layer| last_layer + 1)
    }

    /// Lists the stages of the layers, in order of first appearance.
    pub fn list_stages(&self) -> Vec<Stage> {
        self.nodes.iter().filter_map(|node| node.checkpoint.get_stage()).unique().collect()
    }

    pub fn find_first_rope(&self) -> Option<&Rope> {
        self.nodes.iter().find_map(|node| if let Op::Rope(rope) = &node.op { Some(rope) } else { None })
    }

    pub fn iter_attentions(&self) -> impl Iterator<Item = &Attention> {
        self.nodes
            .iter()
            .filter_map(|node| if let Op::Attention(attention) = &node.op { Some(attention) } else { None })
    }

    /// Returns the graph for a context of `context_length` tokens, which selects LongRoPE's short or long factors.
    pub fn specialize_for_context(&self, context_length: usize) -> Self {
        let mut graph = self.clone();
        for node in &mut graph.nodes {
            if let Op::Rope(Rope {
                factors,
                short_factors: short,
                long_factors: Some((original_context, long_factors)),
                ..
            }) = &mut node.op
                && context_length > *original_context
            {
                *short = factors.replace(long_factors.clone());
            }
        }
        graph
    }

    /// Returns the table of learned position embeddings, if the model has one.
    pub fn find_position_table(&self) -> Option<&Weight> {
        self.nodes
            .iter()
            .find_map(|node| if let Op::Embed { positions, .. } = &node.op { positions.as_ref() } else { None })
    }

    /// Returns the number of columns per head, if the node's rows consist of heads. It is that of the next attention.
    pub fn get_head_size(&self, node_id: NodeId) -> Option<usize> {
        match self.nodes[node_id].class {
            OpClass::AttentionProbs => Some(1),
            OpClass::Query | OpClass::Key | OpClass::Value | OpClass::Attention => self.nodes[node_id..]
                .iter()
                .find_map(|node| if let Op::Attention(attention) = node.op { Some(attention.head_size) } else { None }),
            _ => None,
        }
    }

    pub fn get_vocabulary_size(&self) -> usize {
        self.nodes.last().map_or(0, |logits| logits.width)
    }

    /// Returns, for each node, the last node that reads it, or the node itself if none does. Its value is dead after that.
    pub fn compute_last_readers(&self) -> Vec<NodeId> {
        let mut last_readers: Vec<_> = (0..self.nodes.len()).collect();
        for (node_id, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| last_readers[input] = node_id);
        }
        last_readers
    }
}
