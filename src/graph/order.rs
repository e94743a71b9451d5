//! The order and the op class of checkpoints, with or without a graph.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::{Graph, NodeId, OpClass};
use crate::trace::{Checkpoint, Stage};

/// A sort key for graph order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// The checkpoint's node, or else the node that it follows.
    node_id: Option<NodeId>,
    /// A checkpoint that the graph lacks. These sort in the standard order.
    missing_checkpoint: Option<Checkpoint>,
}

/// Takes the order and the classes from a graph. A checkpoint that the graph lacks has those of its standard name.
#[derive(Default)]
pub struct CheckpointOrder {
    nodes: BTreeMap<Checkpoint, (NodeId, OpClass)>,
}

impl CheckpointOrder {
    pub fn new(graph: Option<&Graph>) -> Self {
        let nodes = graph.into_iter().flat_map(|graph| graph.nodes.iter().enumerate());
        Self { nodes: nodes.map(|(node_id, node)| (node.checkpoint, (node_id, node.class))).collect() }
    }

    pub fn get_rank(&self, checkpoint: Checkpoint) -> Rank {
        if let Some(&(node_id, _)) = self.nodes.get(&checkpoint) {
            return Rank { node_id: Some(node_id), missing_checkpoint: None };
        }
        let mut earlier = self.nodes.range((Bound::Unbounded, Bound::Excluded(checkpoint)));
        let previous = earlier.rfind(|(name, _)| !name.is_custom());
        Rank { node_id: previous.map(|(_, &(node_id, _))| node_id), missing_checkpoint: Some(checkpoint) }
    }

    /// Returns the rank of the first routing node, or of its standard name if the graph has none.
    pub fn get_first_routing_rank(&self) -> Rank {
        let routing_nodes = self.nodes.iter().filter(|(_, (_, class))| *class == OpClass::Routing);
        let first_rank = routing_nodes.map(|(&checkpoint, _)| self.get_rank(checkpoint)).min();
        first_rank.unwrap_or_else(|| self.get_rank(Checkpoint::Layer(0, Stage::FfnRouting)))
    }

    pub fn get_class(&self, checkpoint: Checkpoint) -> OpClass {
        self.nodes.get(&checkpoint).map_or_else(|| OpClass::from_standard_name(checkpoint), |&(_, class)| class)
    }
}
