// Early returns for functions that give a Result.
#ifndef BASE_TRY_H_
#define BASE_TRY_H_

#include <utility>

#include "xrcm/result.h"

#define XRCM_JOIN_INNER(a, b) a##b
#define XRCM_JOIN(a, b) XRCM_JOIN_INNER(a, b)

#define XRCM_RETURN_IF_ERROR(expression)                                    \
  do {                                                                      \
    if (auto outcome = (expression); !outcome.ok()) return outcome.error(); \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define XRCM_ASSIGN_OR_RETURN(target, expression)                                      \
  auto XRCM_JOIN(outcome, __LINE__) = (expression);                                    \
  if (!XRCM_JOIN(outcome, __LINE__).ok()) return XRCM_JOIN(outcome, __LINE__).error(); \
  target = std::move(XRCM_JOIN(outcome, __LINE__)).value()
// NOLINTEND(bugprone-macro-parentheses)

#endif  // BASE_TRY_H_
