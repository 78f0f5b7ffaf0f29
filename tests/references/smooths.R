# Fitted linear predictors for tests/formula/test_smooth_references.py.
# Run in this directory: Rscript smooths.R. The figures are from mgcv 1.8-41.
# Standard errors include the uncertainty of the smoothing parameters.
library(mgcv)

results <- list()
record <- function(case, formula, data, family = gaussian()) {
  fit <- gam(formula, family, data, method = "REML")
  row <- unique(round(seq(1, nrow(data), length.out = 20)))
  fitted <- predict(fit, data[row, ], se.fit = TRUE, unconditional = !is.null(fit$Vc))
  results[[case]] <<- data.frame(
    case, row = row - 1, estimate = signif(fitted$fit, 7), se = signif(fitted$se.fit, 4)
  )
}

chicks <- transform(as.data.frame(ChickWeight), Chick = factor(Chick, ordered = FALSE))
air <- na.omit(airquality[c("Ozone", "Wind", "Temp")])
record("unpenalized", accel ~ s(times, fx = TRUE), MASS::mcycle)
record("default", accel ~ s(times), MASS::mcycle)
record("large_basis", accel ~ s(times, k = 20), MASS::mcycle)
record("additive", log(Ozone) ~ s(Wind) + s(Temp), air)
record("numeric_by", log(Ozone) ~ s(Temp, by = Wind), air)
record("factor_by", Gas ~ Insul + s(Temp, by = Insul), MASS::whiteside)
record("grouped", log(weight) ~ s(Time) + s(Chick, bs = "re"), chicks)
record("bernoulli", type ~ s(age) + s(bmi) + glu, MASS::Pima.tr, binomial())
record("poisson", stations ~ s(mag) + s(depth), quakes, poisson())
record("negative_binomial", stations ~ s(mag) + s(depth), quakes, nb())
write.csv(do.call(rbind, results), "smooths.csv", row.names = FALSE, quote = FALSE)
