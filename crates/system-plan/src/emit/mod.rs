//! Emitters. Each reads a [`Layout`](crate::Layout), and none changes it.

pub mod bridge;
pub mod card;
pub mod caretaker;
pub mod json;
pub mod kvm;
pub mod microkit;
pub mod report;
pub mod root;
pub mod update;
pub mod vmm;
