#pragma once

/// Marks what the shared library exports: the public classes and functions, and those in `detail`
/// that the public headers' inline code calls. All else is hidden.
#define TENSORCALL_API __attribute__((visibility("default")))
