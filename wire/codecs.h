#pragma once

// Every codec that the library brings.

#include <tensorcall/wire/aggregate_codec.h>
#include <tensorcall/wire/container_codecs.h>
#include <tensorcall/wire/scalar_codecs.h>
#include <tensorcall/wire/tensor_codec.h>
#include <tensorcall/wire/torch_codecs.h>
