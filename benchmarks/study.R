# CPU seconds that JAGS needs for one replicate of the factorial article's study: a data set,
# a fit under each coding, and product summaries. Prints one number for each replicate.
suppressPackageStartupMessages({
  library(rjags)
  library(posterior)
})

logistic <- "model {
  for (row in 1:length(y)) {
    y[row] ~ dbern(probability[row])
    logit(probability[row]) <- b[1] + b[2] * first[row] + b[3] * second[row] + b[4] * product[row]
  }
  for (k in 1:4) { b[k] ~ dnorm(0, pow(prior_sd[k], -2)) }
}"

summarize_fit <- function(y, first, second) {
  inputs <- list(
    y = y, first = first, second = second, product = first * second, prior_sd = c(2, 2, 2, 0.2)
  )
  # The article leaves rjags its 1,000 adaptive iterations, and burns in for 1,000 more.
  model <- jags.model(textConnection(logistic), inputs, n.chains = 3, quiet = TRUE)
  update(model, 1000, progress.bar = "none")
  summarise_draws(as_draws_df(coda.samples(model, "b", 3000, progress.bar = "none")))
}

set.seed(1)
for (replicate in seq_len(as.integer(commandArgs(trailingOnly = TRUE)[1]))) {
  timing <- system.time({
    a <- rbinom(2000, 1, 0.5)
    b <- rbinom(2000, 1, 0.5)
    y <- rbinom(2000, 1, plogis(-0.8 + 0.5 * a + 0.9 * b - 0.3 * a * b))
    summarize_fit(y, a, b)
    summarize_fit(y, a - 0.5, b - 0.5)
  })
  cat(timing[["user.self"]] + timing[["sys.self"]], "\n")
}
