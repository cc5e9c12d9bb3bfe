// The algorithm, for whichever vectors, operands and multiplier were included before it.
#pragma once

#include "attend.h"
#include "gather.h"
#include "logits.h"
#include "merge_states.h"
#include "results.h"
