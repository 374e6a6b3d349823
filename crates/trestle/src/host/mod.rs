//! The machine that the tool runs on: its programs, its cache and the Microkit SDK.

pub mod cache;
pub mod cross_compiler;
pub mod decompress;
pub mod files;
pub mod process;
pub mod sdk;
pub mod tools;
