mod btf;
mod code;
mod corrupt;
mod guest;
mod mappings;
mod tasks;
mod tracers;
mod types;
