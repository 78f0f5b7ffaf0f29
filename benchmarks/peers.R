# Fits with rstanarm or JAGS. The arguments are the result's path, and a directory that holds job.json
# and table.csv.
library(jsonlite)
result_path <- commandArgs(TRUE)[1]
directory <- commandArgs(TRUE)[2]
job <- fromJSON(file.path(directory, "job.json"))
suppressMessages(if (job$contender == "jags") {
  library(rjags)
  load.module("glm", quiet = TRUE)
} else {
  library(rstanarm)
})
# Python's order of levels, so that every contender takes the same one as the reference.
invisible(Sys.setlocale("LC_COLLATE", "C"))

is_binary <- function(job) job$family %in% c("bernoulli", "binomial")
is_continuous <- function(job) job$family %in% c("gaussian", "student_t")

# Adds .y, .size (trials or exposure) and .count (individuals), and merges rows where it can.
aggregate_rows <- function(job, table) {
  size <- c(job$trials, job$exposure)
  table$.y <- table[[job$outcome]]
  table$.size <- if (is.null(size)) 1 else table[[size]]
  table$.count <- if (is.null(job$trials)) 1 else table$.size
  if (job$contender == "rstanarm_rows" || !(is_binary(job) || job$family == "poisson")) return(table)
  cell <- rep(1, nrow(table))
  for (values in table[c(job$variables, names(job$groups))]) {
    cell <- cell * (nrow(table) + 1) + match(values, values)
    cell <- match(cell, cell)
  }
  summed <- c(".y", ".size", ".count")
  cells <- table[!duplicated(cell), ]
  cells[summed] <- rowsum(table[summed], cell, reorder = FALSE)
  cells
}

# The package's default priors, in the outcome's units.
get_default_priors <- function(job, rows) {
  rate <- sum(rows$.y) / sum(rows$.size)
  if (is_binary(job)) return(list(intercept = qlogis(rate), prior_sd = 2.5, outcome_sd = 1))
  if (!is_continuous(job)) return(list(intercept = log(rate), prior_sd = 1, outcome_sd = 1))
  list(intercept = rate, prior_sd = if (job$builder == "robust_regression") 10 else 2.5, outcome_sd = sd(rows$.y))
}

fit_rstanarm <- function(job, rows) {
  prior <- get_default_priors(job, rows)
  outcome <- if (is_binary(job) && any(rows$.size != 1)) "cbind(.y, .size - .y)" else ".y"
  offset <- if (!is_binary(job) && any(rows$.size != 1)) "+ offset(log(.size))"
  width <- ncol(model.matrix(reformulate(job$predictors), rows)) - 1
  arguments <- list(
    formula = as.formula(paste(outcome, "~", job$terms, offset)), data = rows,
    family = switch(job$family,
      gaussian = gaussian(), poisson = poisson(), negative_binomial = neg_binomial_2(), binomial()
    ),
    QR = width > 1, prior = normal(0, prior$prior_sd, autoscale = TRUE),
    prior_intercept = normal(prior$intercept, 2.5 * prior$outcome_sd),
    prior_aux = exponential(if (is_continuous(job)) 1 / prior$outcome_sd else 0.1),
    chains = job$chains, warmup = job$warm_up, iter = job$warm_up + job$draws,
    cores = 1, seed = job$seed, refresh = 0
  )
  fit <- if (length(job$groups)) {
    do.call(stan_glmer, c(arguments, list(prior_covariance = decov(regularization = 2))))
  } else {
    do.call(stan_glm, c(arguments, mean_PPD = FALSE))
  }
  draws <- as.array(fit)
  labels <- dimnames(draws)[[3]]
  is_reported <- !startsWith(labels, "b[")
  is_scale <- grepl("^(sigma$|Sigma\\[|reciprocal_dispersion$)", labels)
  labels[!is_scale] <- sprintf("beta[%s]", labels[!is_scale])
  list(
    labels = labels[is_reported], draws = draws[, , is_reported], sampler = "nuts",
    divergences = rstan::get_num_divergent(fit$stanfit)
  )
}

standardize_columns <- function(x, counts) {
  center <- colSums(x * counts) / sum(counts)
  x <- sweep(x, 2, center)
  scale <- sqrt(colSums(x^2 * counts) / (sum(counts) - 1))
  list(z = sweep(x, 2, scale, "/"), center = center, scale = scale)
}

# Each part of a JAGS model has its code, its inputs, and the nodes that it reports by label.
build_jags_coefficients <- function(job, rows, prior) {
  x <- model.matrix(reformulate(job$predictors), rows)
  if (job$builder == "hex_factor") {
    pooled <- c("main", "two_way")
    return(list(
      code = "for (j in 1:length(kind)) { b[j] ~ dnorm(mu[kind[j]], tau[kind[j]]) }
        mu[1] <- 0; tau[1] <- 1; mu[4] <- 0; tau[4] <- pow(0.3, -2)
        for (k in 2:3) {
          mu[k] ~ dnorm(0, pow(0.4, -2)); tau[k] ~ dscaled.gamma(0.3, 3)
          pooled[k - 1] <- mu[k]; pooled[k + 1] <- pow(tau[k], -0.5)
        }",
      inputs = list(X = x, kind = c(1, 2 + pmin(nchar(gsub("[^:]", "", colnames(x)[-1])), 2))),
      reported = list(pooled = c(paste0(pooled, "_mu"), paste0(pooled, "_sigma"))),
      terms = colnames(x), to_original = diag(ncol(x))
    ))
  }
  columns <- standardize_columns(x[, -1, drop = FALSE], rows$.count)
  cholesky_factor <- chol(crossprod(columns$z * sqrt(rows$.count)) / sum(rows$.count))
  inverse <- backsolve(cholesky_factor, diag(nrow(cholesky_factor)))
  slopes <- inverse / columns$scale
  list(
    code = "for (j in 1:length(mu)) { b[j] ~ dnorm(mu[j], pow(prior_sd[j], -2)) }",
    inputs = list(
      X = cbind(1, columns$z %*% inverse), mu = c(prior$intercept, numeric(nrow(cholesky_factor))),
      prior_sd = prior$outcome_sd * c(max(prior$prior_sd, 2.5), rep(prior$prior_sd, nrow(cholesky_factor)))
    ),
    terms = colnames(x), to_original = rbind(c(1, -columns$center %*% slopes), cbind(0, slopes))
  )
}

build_jags_grouping <- function(by, job, rows) {
  slope <- job$groups[[by]]
  inputs <- list(`g#` = match(rows[[by]], unique(rows[[by]])))
  if (is.null(slope)) {
    term <- "u#[g#[i]]"
    scale <- if (job$builder == "hex_factor") {
      "tau# ~ dscaled.gamma(0.5, 3); out# <- pow(tau#, -0.5)"
    } else {
      "out# ~ dexp(1 / outcome_sd); tau# <- pow(out#, -2)"
    }
    code <- paste("for (l in 1:max(g#)) { u#[l] ~ dnorm(0, tau#) }", scale)
    labels <- paste0("sd_", by)
  } else {
    column <- standardize_columns(as.matrix(rows[slope]), rows$.count)
    inputs <- c(inputs, list(`z#` = c(column$z), `m#` = column$center, `s#` = column$scale))
    term <- "u#[g#[i], 1] + u#[g#[i], 2] * z#[i]"
    code <- "for (l in 1:max(g#)) { u#[l, 1:2] ~ dmnorm(c(0, 0), T#) }
      for (k in 1:2) { sd#[k] ~ dexp(1 / outcome_sd); V#[k, k] <- sd#[k]^2 }
      scaled_rho# ~ dbeta(2, 2); V#[1, 2] <- (2 * scaled_rho# - 1) * prod(sd#); V#[2, 1] <- V#[1, 2]
      T# <- inverse(V#); r# <- m# / s#
      out#[1] <- sqrt(V#[1, 1] - 2 * r# * V#[1, 2] + r#^2 * V#[2, 2]); out#[2] <- sd#[2] / s#
      out#[3] <- (V#[1, 2] - r# * V#[2, 2]) / (out#[1] * sd#[2])"
    labels <- paste0(c("sd_", "sd_", "corr_"), by, c("Intercept", slope, paste("Intercept", slope)))
  }
  add_suffix <- function(text) gsub("#", paste0(".", by), text, fixed = TRUE)
  list(
    code = add_suffix(code), term = add_suffix(term), inputs = setNames(inputs, add_suffix(names(inputs))),
    reported = setNames(list(labels), add_suffix("out#"))
  )
}

build_jags_family <- function(job) {
  robust <- job$builder == "robust_regression"
  sigma <- if (robust) "sigma ~ dunif(outcome_sd / 1000, outcome_sd * 1000)" else "sigma ~ dexp(1 / outcome_sd)"
  nu <- if (robust) "nu ~ dexp(1 / 30)" else "excess ~ dgamma(2, 0.1); nu <- 1 + excess"
  switch(job$family,
    gaussian = list(
      row = "y[i] ~ dnorm(eta[i], pow(sigma, -2))", code = sigma, reported = list(sigma = "sigma")
    ),
    student_t = list(
      row = "y[i] ~ dt(eta[i], pow(sigma, -2), nu)", code = c(sigma, nu),
      reported = list(sigma = "sigma", nu = "nu")
    ),
    poisson = list(row = "y[i] ~ dpois(rate[i]); log(rate[i]) <- eta[i] + log(size[i])"),
    negative_binomial = list(
      row = "y[i] ~ dnegbin(alpha / (alpha + size[i] * exp(eta[i])), alpha)",
      code = "alpha ~ dlnorm(1, 0.25)", reported = list(alpha = "alpha")
    ),
    list(row = "y[i] ~ dbin(probability[i], size[i]); logit(probability[i]) <- eta[i]")
  )
}

fit_jags <- function(job, rows) {
  prior <- get_default_priors(job, rows)
  fixed <- build_jags_coefficients(job, rows, prior)
  family <- build_jags_family(job)
  parts <- c(list(fixed, family), lapply(names(job$groups), build_jags_grouping, job, rows))
  collect_field <- function(field) do.call(c, lapply(parts, `[[`, field))
  code <- sprintf(
    "model { for (i in 1:length(y)) { eta[i] <- %s; %s }\n%s }",
    paste(c("inprod(X[i, ], b)", collect_field("term")), collapse = " + "), family$row,
    paste(collect_field("code"), collapse = "\n")
  )
  inputs <- c(collect_field("inputs"), list(y = rows$.y, size = rows$.size, outcome_sd = prior$outcome_sd))
  seeds <- lapply(seq_len(job$chains), function(chain) {
    list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = job$seed * job$chains + chain)
  })
  model <- jags.model(textConnection(code), inputs, seeds, job$chains, n.adapt = 0, quiet = TRUE)
  update(model, job$warm_up, progress.bar = "none")
  adapt(model, 0, end.adaptation = TRUE)
  reported <- collect_field("reported")
  nodes <- jags.samples(model, c("b", names(reported)), job$draws, progress.bar = "none")
  matrices <- lapply(nodes, function(node) matrix(node, ncol = job$draws * job$chains))
  list(
    labels = c(sprintf("beta[%s]", fixed$terms), unlist(reported, use.names = FALSE)),
    draws = t(do.call(rbind, c(list(fixed$to_original %*% matrices$b), matrices[names(reported)]))),
    sampler = "gibbs", divergences = 0
  )
}

measure_run <- function(job, table, directory) {
  fit <- if (job$contender == "jags") fit_jags else fit_rstanarm
  timing <- system.time(result <- suppressWarnings(fit(job, aggregate_rows(job, table))), gcFirst = FALSE)
  result$seconds <- timing[["user.self"]] + timing[["sys.self"]]
  peak_memory <- grep("^VmHWM", readLines("/proc/self/status"), value = TRUE)
  result$megabytes <- as.numeric(gsub("\\D", "", peak_memory)) / 1024
  writeBin(as.double(result$draws), file.path(directory, "draws.bin"))
  c(result[names(result) != "draws"], status = "done")
}

table <- read.csv(file.path(directory, "table.csv"), stringsAsFactors = TRUE)
# Compiling this file's functions to bytecode would take longer than running them.
invisible(compiler::enableJIT(0))
result <- tryCatch(measure_run(job, table, directory), error = function(error) {
  list(status = "failed", note = conditionMessage(error))
})
write_json(result, result_path, auto_unbox = TRUE, digits = NA)
