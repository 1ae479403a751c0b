// All of tensorcall. <tensorcall/rpc/rpc.h> is calls and references alone, and lighter to compile.
#pragma once

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/launch/launch.h>
#include <tensorcall/rpc/rpc.h>
